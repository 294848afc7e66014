"""Experts in one engine: the weights of a choice, a step's cost, and two processes."""

from collections import defaultdict

import pytest

from tests.support import inside, references, steps
from tests.support.checkpoints import tiny
from tests.support.engines import Engine
from tests.support.prompts import TINY_PROMPTS

slow = pytest.mark.slow
SUFFIX = {"method": "suffix", "num_speculative_tokens": 3, "adaptive_length": False}
SUFFIX |= {"share_replies": True}  # It drafts from the first replies, which have no salt.


def check_twice(engine, name):
    """The second time, suffix decoding drafts the first replies."""
    runs = [engine.generate(TINY_PROMPTS, max_tokens=20, ignore_eos=True) for _ in range(2)]
    assert runs[0].tokens == runs[1].tokens == references.greedy(tiny(name), TINY_PROMPTS, 20)
    assert runs[1].accepted > 15


@slow
@pytest.mark.parametrize("name", ["unscaled-softmax", "unscaled-sigmoids"])
def test_weights_that_the_model_does_not_scale_to_a_sum_of_one(name):
    with Engine(tiny(name), SUFFIX, enforce_eager=True) as engine:
        check_twice(engine, name)


def steady_counts(llm, requests):
    counts = steps.counts_of_steady_steps(llm, requests, steps=10)
    assert not any(step.waits for step in counts)
    return min((step.launches.total(), step.launches["graph"]) for step in counts)


def test_a_steady_step_has_no_wait_and_the_launches_of_a_dense_model():
    counts = []
    for name in ("glm-4-moe", "small-vocabulary"):
        with Engine(tiny(name), SUFFIX, max_num_seqs=3) as engine:
            counts.append([engine.run(steady_counts, requests) for requests in (1, 3)])
    assert counts[0] == counts[1] and counts[0][0][1] == 4


@slow
@pytest.mark.parametrize(
    ("name", "whole_experts"),
    [
        ("minimax-m2", True),  # 7 experts, and a norm over both ranks' heads
        ("qwen3-moe", True),
        ("glm-4-moe", True),
        ("mixtral", True),
        ("glm-4-moe", False),
    ],
)
def test_two_processes_hold_half_of_the_experts_or_half_of_each(name, whole_experts):
    def held(worker):
        layers = worker.model_runner.model.modules()
        return next(len(layer.w13_weight) for layer in layers if hasattr(layer, "w13_weight"))

    options = {"tensor_parallel_size": 2, "enable_expert_parallel": whole_experts}
    with Engine(tiny(name), SUFFIX, max_num_seqs=2, **options) as engine:
        check_twice(engine, name)
        experts = engine.run(lambda llm: llm.llm_engine.model_config.get_num_experts())
        halves = [-(-experts // 2), experts // 2] if whole_experts else [experts] * 2
        assert engine.run(lambda llm: llm.collective_rpc(held)) == halves


@slow
@pytest.mark.parametrize("size", [1, 2])
def test_a_drafter_with_experts_runs_whole_or_split_and_drafts_its_own_tokens(size):
    spec = {"model": tiny("mixtral"), "num_speculative_tokens": 3, "adaptive_length": False}
    target, options = "qwen3-moe", {"tensor_parallel_size": 2, "enable_expert_parallel": True}
    spec["draft_tensor_parallel_size"] = size

    def watch(worker):
        worker.drafts = defaultdict(dict)
        inside.record_drafts(worker.model_runner, worker.drafts)

    with Engine(tiny(target), spec, max_num_seqs=1, **options) as engine:
        engine.run(lambda llm: llm.collective_rpc(watch))
        run = engine.generate(TINY_PROMPTS[:1], max_tokens=8, ignore_eos=True)
        drafts = engine.run(lambda llm: llm.collective_rpc(lambda w: w.drafts["0"]))[0]
    assert run.tokens == references.greedy(tiny(target), TINY_PROMPTS[:1], 8)
    known = [(TINY_PROMPTS[0] + run.tokens[0])[:length] for length in list(drafts)[:4]]
    assert list(drafts.values())[:4] == references.greedy(tiny("mixtral"), known, 3)
