"""SmolLM2-360M in float32, on our kernels and on vLLM's own."""

import pytest

from tests.support import methods, references
from tests.support.checkpoints import smol
from tests.support.engines import Engine
from tests.support.prompts import EIGHT

REFERENCE = {"ASCEND_SPEC_KERNELS": "reference"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "prompts", "count", "options"),
    [
        (None, EIGHT, 32, {"short_cuts": True}),
        ("ngram", EIGHT, 32, {"short_cuts": True}),
        ("draft_model", EIGHT, 32, {}),
        ("draft_model", EIGHT[6:], 16, {"env": REFERENCE}),  # Triton's interpreter is slow.
    ],
    ids=["plain", "ngram", "draft_model", "reference"],
)
def test_tokens_are_transformers(name, prompts, count, options):
    with Engine(smol("360M"), name and methods.spec(name), enforce_eager=True, **options) as engine:
        run = engine.generate(prompts, max_tokens=count, ignore_eos=True)
    assert run.tokens == references.greedy(smol("360M"), prompts, count)
    assert bool(run.accepted) == bool(name)
    if name == "draft_model":
        text = run.outputs[0].prompt_token_ids + run.tokens[0]
        drafts = {length: found for length, found in run.drafts[0].items() if length < len(text)}
        wanted = references.greedy(smol("135M"), [text[:length] for length in drafts], methods.K)
        assert list(drafts.values()) == wanted and run.tokens_a_step > 2
