"""Whole engines on each set of kernels. Reference mode is also what runs on a GPU."""

import pytest

from tests.support import inside, references, tiny_heads
from tests.support.checkpoints import read, tiny
from tests.support.engines import Engine
from tests.support.heads import mlp_stage

TARGET = "small-vocabulary"
PROMPTS = [[3, 4, 5, 6] * 5, [9, 8, 7]]
SAMPLED = [
    {"temperature": 1, "seed": 5},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "seed": 6},
]


def sampler_name(llm):
    return type(inside.runner(llm).rejection_sampler).__name__


@pytest.fixture(scope="module")
def plain_samples():
    with Engine(tiny(TARGET)) as engine:
        return engine.generate(PROMPTS, SAMPLED, max_tokens=10, ignore_eos=True).tokens


@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_an_npus_kernels_give_plain_decodings_tokens(kernels, plain_samples):
    env = {"ASCEND_SPEC_KERNELS": kernels}
    with Engine(tiny(TARGET), tiny_heads.spec("draft_model"), env=env) as engine:
        run = engine.generate(PROMPTS, max_tokens=12, ignore_eos=True)
        sampled = engine.generate(PROMPTS, SAMPLED, max_tokens=10, ignore_eos=True)
    assert run.tokens == references.greedy(tiny(TARGET), PROMPTS, 12)
    assert sampled.tokens == plain_samples and run.accepted == run.drafted > 0


def test_an_untied_mlp_speculator_runs_on_upstreams_kernels_with_no_method_named():
    spec, env = {"model": tiny_heads.head("mlp_speculator")}, {"ASCEND_SPEC_KERNELS": "reference"}
    with Engine(tiny(TARGET), spec | {"adaptive_length": False}, env=env) as engine:
        run = engine.generate(PROMPTS[:1], max_tokens=8, ignore_eos=True)
        assert engine.run(sampler_name) == "RejectionSampler"
    assert run.tokens == references.greedy(tiny(TARGET), PROMPTS[:1], 8)
    (config, weights), text = read(spec["model"]), PROMPTS[0] + run.tokens[0]
    states = references.last_hidden_states(tiny(TARGET), text)
    for length in range(len(PROMPTS[0]) + 1, len(text)):
        state, tokens = states[:, length - 2 : length - 1], text[length - 1 : length]
        for stage in range(4):
            state, logits = mlp_stage(weights, config, stage, state, tokens[-1:])
            tokens.append(int(logits.argmax()))
        assert run.drafts[0][length] == tokens[1:]


@pytest.mark.parametrize("rule", ["standard", "block"])
def test_a_model_accepts_its_own_sampled_drafts(rule, plain_samples):
    spec = tiny_heads.spec("draft_model")
    spec |= {"draft_sample_method": "probabilistic", "rejection_sample_method": rule}
    # This also sizes the cache by profiling and warms every kernel up, as an NPU does.
    with Engine(tiny(TARGET), spec, gpu_memory_utilization=0.3) as engine:
        run = engine.generate(PROMPTS, temperature=1, max_tokens=40, ignore_eos=True)
        seeded = engine.generate(PROMPTS, SAMPLED, max_tokens=10, ignore_eos=True)
    assert run.accepted >= 0.99 * run.drafted > 40
    assert run.tokens != references.greedy(tiny(TARGET), PROMPTS, 40)
    assert seeded.tokens == plain_samples
