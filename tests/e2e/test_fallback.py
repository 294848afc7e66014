"""The speculation layer on vLLM's own kernels: on a GPU, or in reference mode without one."""

import pytest
import torch

from tests.support import inside, references, tiny_heads
from tests.support.checkpoints import read, tiny
from tests.support.engines import Engine
from tests.support.heads import mlp_stage
from tests.support.prompts import TINY_PROMPTS

TARGET = "small-vocabulary"
UPSTREAMS_KERNELS = None if torch.cuda.is_available() else {"ASCEND_SPEC_KERNELS": "reference"}


def sampler_name(llm):
    return type(inside.runner(llm).rejection_sampler).__name__


@pytest.mark.slow
def test_an_untied_mlp_speculator_runs_on_upstreams_kernels_with_no_method_named():
    spec = {"model": tiny_heads.head("mlp_speculator")}
    with Engine(tiny(TARGET), spec | {"adaptive_length": False}, env=UPSTREAMS_KERNELS) as engine:
        run = engine.generate(TINY_PROMPTS[:1], max_tokens=8, ignore_eos=True)
        assert engine.run(sampler_name) == "RejectionSampler"
    assert run.tokens == references.greedy(tiny(TARGET), TINY_PROMPTS[:1], 8)
    (config, weights), text = read(spec["model"]), TINY_PROMPTS[0] + run.tokens[0]
    states = references.last_hidden_states(tiny(TARGET), text)
    for length in range(len(TINY_PROMPTS[0]) + 1, len(text)):
        state, tokens = states[:, length - 2 : length - 1], text[length - 1 : length]
        for stage in range(4):
            state, logits = mlp_stage(weights, config, stage, state, tokens[-1:])
            tokens.append(int(logits.argmax()))
        assert run.drafts[0][length] == tokens[1:]


@pytest.mark.parametrize("name", ["ngram", pytest.param("draft_model", marks=pytest.mark.slow)])
def test_replies_are_transformers_and_drafts_are_accepted(name):
    with Engine(tiny(TARGET), tiny_heads.spec(name), env=UPSTREAMS_KERNELS) as engine:
        run = engine.generate(TINY_PROMPTS, max_tokens=10, ignore_eos=True)
        looping = engine.generate(TINY_PROMPTS, max_tokens=12, logit_bias={5: 100})
    assert run.tokens == references.greedy(tiny(TARGET), TINY_PROMPTS, 10)
    assert looping.tokens == [[5] * 12] * 2 and run.accepted + looping.accepted > 5
