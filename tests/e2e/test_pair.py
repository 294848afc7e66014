"""SmolLM2-360M in float32, on our kernels and on vLLM's own."""

import pytest

from tests.support import methods, references
from tests.support.checkpoints import smol
from tests.support.engines import Engine
from tests.support.prompts import EIGHT

REFERENCE = {"ASCEND_SPEC_KERNELS": "reference"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "env"),
    [(None, None), ("ngram", None), ("draft_model", None), ("draft_model", REFERENCE)],
    ids=["plain", "ngram", "draft_model", "reference"],
)
def test_tokens_are_transformers(name, env):
    with Engine(smol("360M"), name and methods.spec(name), env=env, enforce_eager=True) as engine:
        run = engine.generate(EIGHT, max_tokens=32, ignore_eos=True)
    assert run.tokens == references.greedy(smol("360M"), EIGHT, 32)
    assert bool(run.accepted) == bool(name)
    if name == "draft_model":
        text = run.outputs[0].prompt_token_ids + run.tokens[0]
        drafts = {length: found for length, found in run.drafts[0].items() if length < len(text)}
        wanted = references.greedy(smol("135M"), [text[:length] for length in drafts], methods.K)
        assert list(drafts.values()) == wanted and run.tokens_a_step > 2
