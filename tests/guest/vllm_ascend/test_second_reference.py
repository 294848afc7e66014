"""vllm-ascend's runner, without us, and our own device give the same tokens on latent attention."""

import pytest

from tests.support import published
from tests.support.drafting import GREEDY, PROMPTS, SPEC
from tests.support.engines import Engine
from tests.support.vendor_engine import on_vllm_ascend

MTP = {"method": "mtp", "num_speculative_tokens": SPEC["num_speculative_tokens"]}


@pytest.mark.slow
@pytest.mark.parametrize("name", published.LATENT)
def test_both_give_the_same_tokens(name, tmp_path):
    # vllm-ascend always gives an MTP layer the target's embedding, of which a real one has a copy.
    own_embedding = ["model.layers.2.embed_tokens.weight"]
    folder = published.edited(published.target(name), tmp_path, remove=own_embedding)
    has_mtp, is_sparse = name in published.WITH_MTP, name in published.SPARSE
    options = {"enforce_eager": True, "skip_tokenizer_init": True}
    text_only = {"language_model_only": True} if name == "kimi-k2.5" else {}
    with on_vllm_ascend(folder, MTP if has_mtp else None, True, **options, **text_only) as engine:
        theirs = engine.generate(PROMPTS, **GREEDY)
    with Engine(folder, SPEC if has_mtp else None, **options) as engine:
        ours = engine.generate(PROMPTS, **GREEDY)
    assert ours.tokens == theirs.tokens
    # With dense attention, vllm-ascend's later draft steps differ from the plain loop's and ours.
    for own, other in zip(ours.drafts, theirs.drafts, strict=True) if is_sparse else ():
        shared = own.keys() & other.keys()
        assert len(shared) > 4 and all(own[length] == other[length] for length in shared)
