"""Whole engines on each set of kernels."""

import pytest
import torch

from tests.support import references, tiny_heads
from tests.support.checkpoints import tiny
from tests.support.engines import Engine
from tests.support.prompts import TINY_PROMPTS

TARGET = "small-vocabulary"
SAMPLED = [
    {"temperature": 1, "seed": 5},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.9, "seed": 6},
]


@pytest.fixture(scope="module")
def plain_samples():
    with Engine(tiny(TARGET), short_cuts=True) as engine:
        return engine.generate(TINY_PROMPTS, SAMPLED, max_tokens=10, ignore_eos=True).tokens


@pytest.mark.parametrize("kernels", ["torch", pytest.param("triton", marks=pytest.mark.slow)])
def test_an_npus_kernels_give_plain_decodings_tokens(kernels, plain_samples):
    env = None if kernels == "torch" else {"ASCEND_SPEC_KERNELS": kernels}
    with Engine(tiny(TARGET), tiny_heads.spec("draft_model"), env=env, max_num_seqs=2) as engine:
        run = engine.generate(TINY_PROMPTS, max_tokens=12, ignore_eos=True)
        sampled = engine.generate(TINY_PROMPTS, SAMPLED, max_tokens=10, ignore_eos=True)
    assert run.tokens == references.greedy(tiny(TARGET), TINY_PROMPTS, 12)
    assert sampled.tokens == plain_samples and run.accepted == run.drafted > 0


@pytest.mark.parametrize("rule", ["standard", pytest.param("block", marks=pytest.mark.slow)])
def test_a_model_accepts_its_own_sampled_drafts(rule, plain_samples):
    spec = tiny_heads.spec("draft_model")
    spec |= {"draft_sample_method": "probabilistic", "rejection_sample_method": rule}
    with Engine(tiny(TARGET), spec) as engine:
        run = engine.generate(TINY_PROMPTS, temperature=1, max_tokens=40, ignore_eos=True)
        seeded = engine.generate(TINY_PROMPTS, SAMPLED, max_tokens=10, ignore_eos=True)
    assert run.accepted >= 0.99 * run.drafted > 40
    assert run.tokens != references.greedy(tiny(TARGET), TINY_PROMPTS, 40)
    assert seeded.tokens == plain_samples


def test_masked_tokens_are_never_sampled_however_surely_they_are_drafted():
    target, prompt = tiny(TARGET), TINY_PROMPTS[0]
    masked, text = references.greedy(target, [prompt], 12)[0], list(prompt)
    for _ in range(12):
        scores = references.log_probabilities(target, text)[-1].clone()
        scores[masked] = -torch.inf
        text.append(int(scores.argmax()))
    options = {"masked_token_ids": masked, "max_num_seqs": 1}
    with Engine(target, tiny_heads.spec("draft_model"), **options) as engine:
        for eagerly in ({}, {"logprobs": 1}):
            run = engine.generate([prompt], max_tokens=12, ignore_eos=True, **eagerly)
            assert run.tokens == [text[len(prompt) :]] and run.accepted < run.drafted
