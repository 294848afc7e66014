"""Predicted outputs and `with_lookup` on vllm-ascend's own runner, in graphs and asynchronously."""

from copy import copy
from dataclasses import dataclass

import pytest
import torch

from tests.support import copies, inside, references
from tests.support.checkpoints import smol
from tests.support.copies import edited, replies
from tests.support.engines import Engine, Run
from tests.support.vendor_engine import checkpoints, on_vllm_ascend, serving_on_vllm_ascend
from vllm_ascend_spec.ascend.runtime.emulator import audit
from vllm_ascend_spec.speculation.tuner.sources import Source

slow = pytest.mark.slow
K, COUNT, STRANGER = 3, 33, 400
# The second crosses a block while it decodes, and the third is prefilled in chunks.
PROMPTS = [
    torch.randint(4, 512, (size,), generator=torch.Generator().manual_seed(size)).tolist()
    for size in (20, 115, 140)
]
LOOKUP = {"with_lookup": True, "suffix_decoding_corpus_tokens": 1024}
IN_CI = ("deepseek", "qwen3.5")


@dataclass
class Family:
    name: str
    engine: Engine
    alone: Run  # what vllm-ascend answers without us


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=[] if name in IN_CI else slow) for name in checkpoints.FAMILIES
    ],
)
def family(request):
    model, spec = checkpoints.target(request.param), checkpoints.spec(request.param)
    options = {"enable_prefix_caching": True}
    with on_vllm_ascend(model, spec, alone=True, **options) as engine:
        alone = engine.generate(PROMPTS, max_tokens=COUNT, ignore_eos=True)
    with on_vllm_ascend(model, spec | LOOKUP, **options) as engine:
        yield Family(request.param, engine, alone)


def test_right_edited_and_wrong_predictions_under_lengths_that_rise_and_fall(family):
    right = family.alone.tokens
    family.engine.run(inside.dictate_steps, [3, 1, 3, 0, 2, 0, 0, 1, 3])
    predictions = [right[0], edited(right[1], STRANGER), right[2][:3] + [STRANGER] * 30]
    outcome = replies(family.engine, PROMPTS, COUNT, predictions)
    assert outcome.tokens == right
    counts = [output.outputs[0].spec_decode_metrics for output in outcome.run.outputs]
    accepted = [each.accepted_prediction_tokens for each in counts]
    rejected = [each.rejected_prediction_tokens for each in counts]
    assert accepted[0] > accepted[1] > accepted[0] / 2 > accepted[2]
    assert rejected[0] == 0 < rejected[1]
    assert sum(accepted) == outcome.accepted(Source.PREDICTION)
    assert outcome.accepted(Source.METHOD) > 0  # The head drafts where a prediction is lost.


def test_a_right_prediction_fills_the_steps(family):
    family.engine.run(inside.dictate_steps, [K])
    outcome = replies(family.engine, PROMPTS[:2], COUNT, family.alone.tokens[:2])
    assert outcome.tokens == family.alone.tokens[:2]
    assert outcome.tokens_a_step >= 0.9 * (K + 1) > family.alone.tokens_a_step


def test_a_lookup_drafts_an_earlier_reply_but_only_under_its_salt(family):
    family.engine.run(inside.dictate_steps, [15])
    first, again, other = (replies(family.engine, PROMPTS[:1], COUNT, salt=salt) for salt in "aab")
    assert first.tokens == again.tokens == other.tokens == family.alone.tokens[:1]
    assert other.run.drafts == first.run.drafts
    assert again.accepted(Source.LOOKUP) > COUNT // 2 > first.accepted(Source.LOOKUP)
    # A recurrent state has a copy for each row, so there a lookup is as long as the head.
    longest = sum(map(bool, again.run.accepted_by_position))
    assert longest == (K if family.name == "qwen3.5" else 15)


def test_a_prediction_outlives_preemption(family):
    family.engine.run(inside.dictate_steps, [3, 2, 3, 0, 1])
    prompts, right = [PROMPTS[1]] * 2, [family.alone.tokens[1]] * 2
    blocks = family.engine.run(blocks_for_all_but_one, prompts)
    outcome = replies(family.engine, prompts, COUNT, right, blocks=blocks)
    assert outcome.tokens == right and outcome.run.counters["num_preemptions"] > 0
    assert outcome.accepted(Source.PREDICTION) == outcome.drafted(Source.PREDICTION) > COUNT


def blocks_for_all_but_one(llm, prompts):
    """Returns one block less than the replies need, by generating them."""
    inside.forget_prefixes(llm)
    pool, engine = inside.scheduler(llm).kv_cache_manager.block_pool, llm.llm_engine
    free = least = pool.get_num_free_blocks()
    params = inside.SamplingParams(temperature=0, max_tokens=COUNT, ignore_eos=True)
    for index, prompt in enumerate(prompts):
        engine.add_request(str(index), {"prompt_token_ids": prompt}, params)
    while engine.has_unfinished_requests():
        engine.step()
        least = min(least, pool.get_num_free_blocks())
    return free - least - 1


def test_a_prediction_drafts_after_a_prefix_hit(family):
    family.engine.run(inside.dictate_steps, [3, 1, 2])
    replies(family.engine, PROMPTS[2:], 1)
    outcome = replies(family.engine, PROMPTS[2:], COUNT, family.alone.tokens[2:])
    assert outcome.tokens == family.alone.tokens[2:]
    assert outcome.run.outputs[0].num_cached_tokens == 128
    assert outcome.accepted(Source.PREDICTION) == outcome.drafted(Source.PREDICTION) > COUNT // 2


@slow
def test_a_lookup_is_longer_than_the_head_only_in_the_rows_that_a_batch_leaves(family):
    """Four requests fill the largest of vllm-ascend's graphs, with 16 rows."""
    family.engine.run(inside.dictate_steps, [15])
    params = {"temperature": 0, "max_tokens": 9, "ignore_eos": True}
    widths = []
    for count in (1, 2, 4):
        run, graphs = family.engine.run(inside.generate_noting_graphs, PROMPTS[:1] * count, params)
        assert run.tokens == [family.alone.tokens[0][:9]] * count
        widths.append(min(rows for _, rows in graphs))
    assert widths == ([4, 4, 4] if family.name == "qwen3.5" else [16, 8, 4])
    assert family.engine.run(copies.passes_of_the_head, PROMPTS[0]) == K


@slow
@pytest.mark.parametrize("method", ["dflash", "ngram", "suffix", "draft_model"])
def test_a_prediction_drafts_under_the_other_methods_at_a_fixed_length(method):
    model = checkpoints.target("qwen3")
    spec = checkpoints.spec("qwen3", method) | {"adaptive_length": False}
    spec |= {"model": model} if method == "draft_model" else {}
    spec |= {"suffix_decoding_corpus_tokens": 1024} if method in ("ngram", "suffix") else LOOKUP
    # vllm-ascend cannot capture a draft model's graphs.
    with on_vllm_ascend(model, spec, enforce_eager=method == "draft_model") as engine:
        unpredicted = replies(engine, PROMPTS[:2], COUNT)
        # The second request has none, and keeps the method's drafts.
        outcome = replies(engine, PROMPTS[:2], COUNT, [unpredicted.tokens[0], None])
    assert outcome.tokens == unpredicted.tokens == references.greedy(model, PROMPTS[:2], COUNT)
    assert outcome.accepted(Source.PREDICTION) == outcome.drafted(Source.PREDICTION) == 24
    drafts, before = (each.run.drafts[1] for each in (outcome, unpredicted))
    in_its_prefill = {len(PROMPTS[1]): None}  # Those drafts are never verified.
    assert drafts | in_its_prefill == before | in_its_prefill


@slow
@pytest.mark.parametrize("rule", ["standard", "block"])
def test_its_sampler_is_unbiased_beside_drawn_drafts_but_only_with_one_hot_logits(rule):
    spec = copies.chain_spec(rejection_sample_method=rule)
    with on_vllm_ascend(copies.chain_target(), spec, max_num_seqs=16) as engine:
        assert copies.p_value_with_copied_and_drawn_drafts(engine, 200) > 1e-3
        engine.run(copies.keep_the_drafters_logits)
        assert copies.p_value_with_copied_and_drawn_drafts(engine, 64) < 1e-3


@slow
def test_a_seeded_reply_is_the_one_that_it_gives_alone_whatever_is_predicted_or_looked_up():
    model, spec = checkpoints.target("qwen3"), checkpoints.spec("qwen3")
    seeded = {"temperature": 1, "seed": 5}
    with on_vllm_ascend(model, spec, alone=True) as engine:
        alone = engine.generate(PROMPTS[:1], max_tokens=COUNT, ignore_eos=True, **seeded)
    with on_vllm_ascend(model, spec | LOOKUP) as engine:
        for _ in range(2):  # The second time, a lookup would find the whole reply.
            outcome = replies(engine, PROMPTS[:1], COUNT, alone.tokens, salt="a", **seeded)
            assert outcome.tokens == alone.tokens
            assert outcome.accepted(Source.METHOD) == alone.accepted > 0


def cost_of_the_mixer(llm, prediction):
    """Returns our launches around the speculator in each step, and the host's waits among them."""
    speculator, steps = inside.runner(llm).speculator, []
    mixed = speculator.propose
    mix, (own,) = mixed.func, mixed.args

    def unobserved(*args, **kwargs):
        with audit.unobserved():
            return own(*args, **kwargs)

    def observed(batch, *args, **kwargs):
        batch = copy(batch)
        batch.idx_mapping = batch.idx_mapping.clone()  # The audit has not seen its upload.
        steps.append(audit.StepCounts())
        with audit.observe(steps[-1]):
            return mix(unobserved, batch, *args, **kwargs)

    speculator.propose = observed
    try:
        params = {"temperature": 0, "max_tokens": 9, "extra_args": {"prediction": prediction}}
        inside.generate(llm, PROMPTS[:1], [params])
    finally:
        speculator.propose = mixed
    return [step.launches.total() for step in steps], sum(step.waits.total() for step in steps)


@slow
@pytest.mark.parametrize("lookup", [{}, LOOKUP], ids=["prediction", "lookup"])
def test_only_a_batch_with_copies_pays_for_the_mixer_and_none_waits(lookup):
    spec = checkpoints.spec("qwen3") | {"adaptive_length": False} | lookup
    with on_vllm_ascend(checkpoints.target("qwen3"), spec) as engine:
        (before, waits), (predicted, more_waits), (after, _) = (
            engine.run(cost_of_the_mixer, prediction) for prediction in (None, [50] * 9, None)
        )
    assert waits == more_waits == 0 and max(before) < max(predicted) <= (260 if lookup else 223)
    assert max(before) == max(after[1:]) <= (82 if lookup else 0)


def break_an_operator():
    """Has it fail on the last rank alone."""
    from vllm.distributed import get_tp_group

    from vllm_ascend_spec.speculation.lookup import prediction

    def match_sizes(*args, original=prediction.match_sizes):
        if get_tp_group().is_last_rank:
            raise RuntimeError("out of memory")
        return original(*args)

    prediction.match_sizes = match_sizes


@slow
def test_a_server_with_a_rank_that_cannot_follow_a_prediction_does_without():
    model, spec = checkpoints.target("qwen3"), checkpoints.spec("qwen3")
    right = references.greedy(model, PROMPTS[:1], COUNT)
    options = {"before_start": break_an_operator, "tensor_parallel_size": 2}
    with on_vllm_ascend(model, spec, **options) as engine:
        engine.run(inside.dictate_steps, [K])
        outcome = replies(engine, PROMPTS[:1], COUNT, right)
    assert outcome.tokens == right
    assert outcome.drafted(Source.PREDICTION) == 0 < outcome.accepted(Source.METHOD)


@slow
def test_a_long_copy_on_two_ranks_that_split_the_experts_in_bfloat16():
    model, spec = checkpoints.target("deepseek"), checkpoints.spec("deepseek") | LOOKUP
    right = references.greedy(model, PROMPTS[:1], COUNT)
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": True, "dtype": "bfloat16"}
    with on_vllm_ascend(model, spec, **options) as engine:
        engine.run(inside.dictate_steps, [15])
        outcome = replies(engine, PROMPTS[:1], COUNT, right)
    assert outcome.tokens == right and outcome.tokens_a_step == 16


TEXT = (
    "The harbour office opens at seven on weekdays. Skippers must report their arrival within an "
    "hour, and pay the berth fee before they leave. Fuel is sold at the north pier until dusk."
)


@slow
@pytest.mark.xdist_group("large models")
def test_a_real_model_edits_a_text_with_a_prediction_through_openais_client():
    # An n-gram of 60 tokens is never found, so every accepted token is the prediction's.
    spec = {"method": "ngram", "num_speculative_tokens": 7, "adaptive_length": False}
    spec |= {"prompt_lookup_min": 60, "prompt_lookup_max": 60}
    misspelt = TEXT.replace("arrival", "arival").replace("until", "untill")
    question = f"Fix the spelling. Reply with the whole corrected text.\n\n{misspelt}"
    with serving_on_vllm_ascend(smol("360M"), spec) as server:
        answer = server.client.chat.completions.create(
            model="m",
            messages=[{"role": "user", "content": question}],
            prediction={"type": "content", "content": misspelt},
            temperature=0,
            max_tokens=60,
        )
        assert "guest of vllm-ascend" in server.log
    details = answer.usage.completion_tokens_details
    assert answer.choices[0].message.content == TEXT  # as transformers answers
    assert details.accepted_prediction_tokens > answer.usage.completion_tokens / 2
    assert details.rejected_prediction_tokens > 0
    print("##", answer.usage.completion_tokens, details)
