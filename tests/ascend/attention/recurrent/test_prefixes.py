"""A request that begins from a kept state computes as one that reads its whole prompt."""

import json
import random

import pytest

from tests.support import inside, references, servers, tiny_heads
from tests.support.drafting import count_reference_drafts
from tests.support.engines import Engine
from tests.support.recurrent import DENSE, MOE, tiny
from tests.support.recurrent_engines import MTP, OPTIONS, SPECS, poison
from vllm_ascend_spec.ascend.attention.recurrent.prefixes import KeptPrefixes

TEXT = random.Random(0).choices(range(3, 500), k=600)
SHORT = {"max_tokens": 8, "ignore_eos": True, "logprobs": 0}


def worst_error(run, target=None):
    """Of the replies' logprobs, which show a wrong state where the tokens might not."""
    errors = []
    for output, reply in zip(run.outputs, run.tokens, strict=True):
        rows = references.log_probabilities(target or tiny(DENSE), output.prompt_token_ids + reply)
        both = zip(rows[-len(reply) - 1 : -1], reply, output.outputs[0].logprobs, strict=True)
        errors += [abs(row.max() - found[token].logprob) for row, token, found in both]
    return max(errors)


def hits(engine, *prompts, target=None):
    """The cached tokens of prompts that are sent one after another."""
    runs = [engine.generate([prompt], **SHORT) for prompt in prompts]
    assert max(worst_error(run, target) for run in runs) < 1e-3
    return [run.outputs[0].num_cached_tokens for run in runs]


@pytest.fixture
def fresh(shared):
    """It keeps four states."""
    engine = shared("kept states", lambda: Engine(tiny(DENSE), MTP, **OPTIONS))
    engine.run(inside.forget_prefixes)
    engine.run(inside.set_token_budget)
    engine.run(poison)
    return engine


def test_each_turn_of_a_chat_goes_on_from_the_last_ones_prompt(fresh):
    assert hits(fresh, TEXT[:140], TEXT[:300], TEXT[:385], TEXT[:385]) == [0, 128, 256, 384]
    run = fresh.generate([TEXT[:400]], max_tokens=16, ignore_eos=True)
    assert run.outputs[0].num_cached_tokens == 384
    assert count_reference_drafts(MTP, tiny(DENSE), run) >= 8


def test_the_second_prompt_with_a_prefix_keeps_its_state_for_the_third(fresh):
    prompts = [TEXT[:200] + [n] * 100 for n in (5, 6, 7)]
    assert hits(fresh, *prompts) == [0, 0, 128]


@pytest.mark.parametrize(("own", "cached"), [(9, [0, 128, 128]), (130, [0, 0, 128])])
def test_prompts_that_arrive_together_wait_for_a_state_that_is_coming(fresh, own, cached):
    run = fresh.generate([TEXT[:130] + [n] * own for n in (5, 6, 7)], **SHORT)
    assert [output.num_cached_tokens for output in run.outputs] == cached
    assert worst_error(run) < 1e-3


def test_blocks_whose_state_gave_way_are_no_hit(fresh):
    prompts = [TEXT[n : n + 130] for n in range(5)]
    assert hits(fresh, *prompts, prompts[1], prompts[0], prompts[0]) == [0] * 5 + [128, 0, 128]


def test_another_salt_and_a_reset_get_no_hit(fresh):
    def salted(llm, salt):
        prompt = {"prompt_token_ids": TEXT[:130], "cache_salt": salt}
        return llm.generate(prompt, inside.SamplingParams(max_tokens=1))[0].num_cached_tokens

    assert [fresh.run(salted, salt) for salt in "aba"] == [0, 0, 128]
    fresh.run(inside.forget_prefixes)
    assert fresh.run(salted, "a") == 0


def test_a_preempted_request_goes_on_from_its_kept_state(fresh):
    def noting_restores(llm, *arguments):
        state, restored = inside.runner(llm).model_state, []
        state.restore = lambda *given, own=state.restore: restored.append(own(*given))
        run = inside.generate_in_few_blocks(llm, *arguments)
        del state.restore
        return run, len(restored)

    prompts, params = [TEXT[:246], TEXT[9:254]], {**SHORT, "max_tokens": 24, "temperature": 0}
    run, restores = fresh.run(noting_restores, 4, prompts, [params] * 2)
    assert run.counters["num_preemptions"] >= restores > 0 and worst_error(run) < 1e-3


@pytest.mark.parametrize("left_out", [None, "states", "recent", "inputs"])
def test_a_state_kept_after_a_chunk_as_short_as_drafts_needs_its_rings(fresh, left_out):
    def spoil(llm):
        for layer in inside.runner(llm).model_state._layers if left_out else ():
            getattr(layer.kept, left_out).zero_()

    fresh.run(inside.set_token_budget, 125)  # so the last chunk before the stop has 3 rows
    fresh.generate([TEXT[:140]], max_tokens=1)
    fresh.run(spoil)
    run = fresh.generate([TEXT[:131]], **SHORT)
    assert run.outputs[0].num_cached_tokens == 128
    assert worst_error(run) > 1e-2 if left_out else worst_error(run) < 1e-3


def check_random_traffic(engine, seed, rounds, target=None):
    """Batches of prompts that grow out of earlier ones, with more prefixes than places."""
    rng, known, cached = random.Random(seed), [TEXT[:260]], 0
    for _ in range(rounds):
        engine.run(inside.set_token_budget, rng.choice([None, 63, 127, 200]))
        prompts = [
            rng.choice(known)[: rng.choice([128, 129, 256, 257, 300])]
            + rng.choices(TEXT, k=rng.choice([0, 1, 130]))
            for _ in range(rng.randint(1, 5))
        ]
        run = engine.generate(prompts, **SHORT)
        assert worst_error(run, target) < 1e-3
        known += prompts
        cached += sum(output.num_cached_tokens for output in run.outputs)
    assert cached > 64 * rounds


def test_random_traffic(fresh):
    check_random_traffic(fresh, seed=0, rounds=5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "spec", "options"),
    [
        (DENSE, None, {}),
        (DENSE, None, {"short_cuts": True}),
        (MOE, SPECS["suffix"], {"short_cuts": True}),
        (DENSE, tiny_heads.spec("draft_model") | {"adaptive_length": True}, {}),
        (MOE, MTP, {"tensor_parallel_size": 2}),
        (DENSE, MTP, {"pipeline_parallel_size": 2}),
    ],
    ids=["plain", "synchronous", "suffix", "draft model", "tensor", "pipeline"],
)
def test_random_traffic_under_each_scheduler_and_on_two_processes(family, spec, options):
    with Engine(tiny(family), spec, **OPTIONS, **options) as engine:
        check_random_traffic(engine, seed=1, rounds=10, target=tiny(family))


@pytest.mark.slow
def test_data_parallel_ranks_keep_states_of_their_own():
    flags = ["--data-parallel-size=2", "--api-server-count=1", "--enable-expert-parallel"]
    flags += ["--max-num-seqs=4", "--num-gpu-blocks-override=20", "--enable-prompt-tokens-details"]
    flags += [f"--speculative-config={json.dumps(MTP)}", "--max-num-batched-tokens=128"]
    request = {"model": "m", "prompt": TEXT[:140], "max_tokens": 12, "temperature": 0}
    request["extra_body"] = {"ignore_eos": True, "return_token_ids": True}
    with servers.serving(tiny(MOE), *flags, VLLM_WORKER_MULTIPROC_METHOD="fork") as server:
        replies = [
            server.client.completions.create(**request, extra_headers={"X-data-parallel-rank": n})
            for n in "0101"
        ]
    (wanted,) = references.greedy(tiny(MOE), [TEXT[:140]], 12)
    assert [reply.choices[0].token_ids for reply in replies] == [wanted] * 4
    details = [reply.usage.prompt_tokens_details for reply in replies]
    assert [each.cached_tokens if each else 0 for each in details] == [0, 0, 128, 128]


def test_as_many_chats_as_places_never_miss():
    kept = KeptPrefixes(8)
    for chat in range(8):
        kept.keep((chat, 0), False, None)
    for turn in range(5):
        for chat in range(8):
            assert kept.use((chat, turn)) == kept.keep((chat, turn + 1), False, (chat, turn))


def test_a_shared_prefix_outlasts_the_prompts_that_grow_from_it():
    kept = KeptPrefixes(3)
    place = kept.keep("system", True, None)
    for prompt in range(9):
        assert kept.use("system") == place != kept.keep(prompt, False, "system")
