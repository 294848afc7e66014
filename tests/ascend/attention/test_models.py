"""Each architecture, with sliding windows and both layouts, against transformers."""

import pytest

from tests.support import inside, references
from tests.support.checkpoints import tiny
from tests.support.engines import Engine
from vllm_ascend_spec.ascend.families import FAMILIES

LONG = [3, 4, 5, 6] * 34
PROMPTS = [LONG, list(range(20, 37)), [*LONG, 99], [70, 71]]


@pytest.mark.parametrize(
    "name", [each.name.lower() for each in FAMILIES.values() if each.attention == "paged"]
)
def test_prefill_chunks_cache_hits_and_verification_mix_in_one_batch(name):
    spec = {"model": tiny(name), "num_speculative_tokens": 3, "adaptive_length": False}
    with Engine(tiny(name), spec, max_num_seqs=4) as engine:
        engine.run(inside.set_token_budget, 70)
        run = engine.generate(PROMPTS, max_tokens=30, ignore_eos=True)
        alone = engine.generate(PROMPTS[:1], max_tokens=30, ignore_eos=True)  # in graphs
    assert run.tokens == references.greedy(tiny(name), PROMPTS, 30)
    assert alone.tokens == run.tokens[:1] and alone.outputs[0].num_cached_tokens == 128
    assert run.accepted == run.drafted > 60 and alone.accepted == alone.drafted


@pytest.mark.parametrize("drafter", [None, "mistral"])
def test_mixed_windows_alone_and_beside_a_drafter_with_other_pages(drafter):
    spec = {"model": tiny(drafter)} if drafter else {"method": "suffix"}
    spec |= {"num_speculative_tokens": 3, "adaptive_length": False}
    with Engine(tiny("qwen2"), spec, enforce_eager=True) as engine:
        run = engine.generate(PROMPTS, max_tokens=12, ignore_eos=True)
    assert run.tokens == references.greedy(tiny("qwen2"), PROMPTS, 12)
    if drafter:
        text = run.outputs[0].prompt_token_ids + run.tokens[0]
        known = [text[:length] for length in run.drafts[0]]
        assert list(run.drafts[0].values()) == references.greedy(tiny(drafter), known, 3)
