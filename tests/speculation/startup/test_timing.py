"""Real engines time steps at start-up, on our own device and as a guest."""

import json
import re
from functools import partial

import pytest

from tests.support import file_connector, references, timed_starts, tiny_heads
from tests.support.checkpoints import tiny
from tests.support.engines import Engine
from tests.support.guests import guest
from tests.support.prompts import TINY_PROMPTS
from tests.support.servers import serving
from tests.support.timed_starts import TIMING
from tests.support.vendor_engine import checkpoints, on_vllm_ascend, serving_on_vllm_ascend

slow = pytest.mark.slow
TARGET = "small-vocabulary"
TUNED = {"adaptive_length": True}
SUFFIX = {"method": "suffix", "num_speculative_tokens": 7, "share_replies": True}
PROMPT, TOKENS = list(checkpoints.ALPHABET)[:20], 24


def on_our_device(spec, **options):
    options = {"late_env": TIMING, "max_num_seqs": 4} | options
    return tiny(TARGET), Engine(tiny(TARGET), spec | TUNED, **options)


def on_cuda(spec, **options):
    return tiny(TARGET), guest(spec | TUNED, late_env=TIMING, max_num_seqs=2, **options)


def on_the_vendors(family, **options):
    model = checkpoints.target(family)
    return model, on_vllm_ascend(model, checkpoints.spec(family) | TUNED, env=TIMING, **options)


STARTS = {
    "suffix": lambda **own: on_our_device(SUFFIX, **own),
    "draft model": lambda **own: on_our_device(tiny_heads.spec("draft_model"), **own),
    "head and lookup": lambda **own: on_our_device(
        tiny_heads.spec("eagle3") | {"with_lookup": True}, **own
    ),
    "short cuts": lambda **own: on_our_device(
        tiny_heads.spec("draft_model"), short_cuts=True, async_scheduling=True, **own
    ),
    "cuda": lambda **own: on_cuda(SUFFIX, **own),
    "vllm-ascend, deepseek": partial(on_the_vendors, "deepseek"),
    "vllm-ascend, qwen3.5": partial(on_the_vendors, "qwen3.5"),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[slow] * (name != "suffix")) for name in STARTS]
)
def test_real_graphs_are_timed_and_the_first_request_gets_its_full_length_at_once(name):
    model, engine = STARTS[name](before_start=timed_starts.watch)
    (expected,) = references.greedy(model, [PROMPT], TOKENS)
    with engine:
        claimed, taken = engine.run(timed_starts.graphs_claimed_and_taken)
        reply, lengths = engine.run(timed_starts.lengths_planned, PROMPT, expected)
        ceiling = engine.run(lambda llm: llm.llm_engine.vllm_config.num_speculative_tokens)
    assert claimed == taken and None in taken
    if name == "short cuts":  # Only a lone request has graphs there.
        assert set(taken) == {None, (1, 1), (1, 2), (1, 3), (1, 5)}
    else:
        assert len(set(taken)) > 5
    assert reply == expected and lengths[0] == ceiling


@slow
def test_no_state_is_left_behind_even_by_a_step_that_fails():
    (expected,) = references.greedy(tiny(TARGET), [PROMPT], TOKENS)

    def start(**options):
        with on_our_device(SUFFIX, **options)[1] as engine:
            state, timings = engine.run(timed_starts.state_left), engine.run(timed_starts.timings)
            reply, lengths = engine.run(timed_starts.lengths_planned, PROMPT, expected)
        assert reply == expected
        return state, bool(timings), lengths[0]

    untimed = start(late_env={})
    assert untimed[1:] == (False, 0) and untimed[0]["learnt"]
    assert start(before_start=timed_starts.watch) == (untimed[0], True, 7)
    assert start(before_start=partial(timed_starts.watch, fails_at=3)) == untimed


@slow
def test_a_decode_node_times_its_steps_out_of_its_connectors_sight(tmp_path):
    node = file_connector.node("kv_consumer", str(tmp_path))
    model, engine = on_the_vendors("deepseek", kv_transfer_config=node)
    with engine:
        assert engine.run(timed_starts.timings) and not list(tmp_path.iterdir())
        assert engine.generate([PROMPT], max_tokens=8).tokens == references.greedy(
            model, [PROMPT], 8
        )


@slow
@pytest.mark.parametrize("split", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_the_ranks_of_one_model_time_their_steps_together(split):
    model, engine = on_our_device(tiny_heads.spec("draft_model"), **{split: 2})
    with engine:
        assert len(engine.run(timed_starts.timings)) > 5
        run = engine.generate(TINY_PROMPTS, max_tokens=16, ignore_eos=True)
    assert run.tokens == references.greedy(model, TINY_PROMPTS, 16)


@slow
@pytest.mark.parametrize("is_guest", [False, True], ids=["our device", "vllm-ascend"])
def test_ranks_that_share_experts_time_the_same_steps(is_guest):
    model, spec = checkpoints.target("deepseek"), checkpoints.spec("deepseek") | TUNED
    flags = ["--data-parallel-size=2", "--enable-expert-parallel", "--api-server-count=1"]
    flags += ["--max-num-seqs=2", "-cc.decode_cudagraph_capture_request_sizes=[2]"]
    flags += ["--kernel-config.enable_jit_warmup=false"]
    if is_guest:
        flags += ["-cc.cudagraph_mode=FULL_DECODE_ONLY"]
        start = serving_on_vllm_ascend(model, spec, *flags, **TIMING)
    else:
        flags += ["--num-gpu-blocks-override=20", "--max-num-batched-tokens=128"]
        start = serving(model, *flags, f"--speculative-config={json.dumps(spec)}", **TIMING)
    request = {"model": "m", "prompt": PROMPT, "max_tokens": 12, "temperature": 0}
    with start as server:
        reply = server.client.completions.create(**request, extra_body={"return_token_ids": True})
        said = re.findall(r"timed \d+ kinds of step, of up to \d+ rows", server.log)
    assert len(said) == 2 and said[0] == said[1]
    assert [reply.choices[0].token_ids] == references.greedy(model, [PROMPT], 12)
