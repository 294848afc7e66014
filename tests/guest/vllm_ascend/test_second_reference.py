"""vllm-ascend's runner, without us, and our own device give the same tokens on latent attention."""

import pytest

from tests.support import published
from tests.support.drafting import GREEDY, PROMPTS, SPEC
from tests.support.engines import Engine
from tests.support.vendor_engine import on_vllm_ascend

MTP = {"method": "mtp", "num_speculative_tokens": SPEC["num_speculative_tokens"]}


@pytest.mark.slow
@pytest.mark.parametrize("name", published.LATENT)
def test_both_give_the_same_tokens_and_the_same_drafts(name):
    folder, has_mtp = published.target(name), name in published.WITH_MTP
    options = {"enforce_eager": True, "skip_tokenizer_init": True}
    text_only = {"language_model_only": True} if name == "kimi-k2.5" else {}
    with on_vllm_ascend(folder, MTP if has_mtp else None, True, **options, **text_only) as engine:
        theirs = engine.generate(PROMPTS, **GREEDY)
    with Engine(folder, SPEC if has_mtp else None, **options) as engine:
        ours = engine.generate(PROMPTS, **GREEDY)
    assert ours.tokens == theirs.tokens
    for own, other in zip(ours.drafts, theirs.drafts, strict=True) if has_mtp else ():
        shared = own.keys() & other.keys()
        assert len(shared) > 4 and all(own[length] == other[length] for length in shared)
