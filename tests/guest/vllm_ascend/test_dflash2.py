"""vllm-ascend's own DFlash2, under a guest's checks, tuned length, mixer and list."""

import pytest

from tests.support import blocks, checkpoints, copies, counting, dflash2, drafter_loading, inside
from tests.support.listed import listing
from tests.support.settings import assert_refused, configure
from tests.support.vendor_engine import on_vllm_ascend
from tests.support.vendor_engine.checkpoints import target as family
from vllm_ascend_spec.speculation.protocol import Source

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("vllm-ascend's DFlash2")]
PROMPTS = [[(7 * place + 3) % 509 for place in range(30)], [9, 8, 7]]
COUNT = 12
LOOKUP = {"with_lookup": True, "suffix_decoding_corpus_tokens": 1024}


@pytest.fixture(scope="module")
def target():
    return checkpoints.tiny(blocks.TARGET)


@pytest.fixture(scope="module")
def served(target):
    spec = dflash2.spec(adaptive_length=True, num_speculative_tokens=3)
    with on_vllm_ascend(target, spec, max_num_seqs=2) as engine:
        engine.spec = spec
        yield engine


def test_its_drafts_are_the_references_under_lengths_that_rise_and_fall(served, target):
    served.run(inside.dictate_steps, [3])
    run = served.generate(PROMPTS, max_tokens=COUNT, ignore_eos=True)
    dflash2.assert_references(served.spec, target, run)

    served.run(inside.dictate_steps, [3, 1, 0, 2, 0, 0, 3])
    changing = served.generate(PROMPTS, max_tokens=COUNT, ignore_eos=True)
    assert changing.tokens == run.tokens
    first, second, third = changing.verified_by_position[:3]
    assert run.verified_by_position[0] > first > second > third > 0
    # At length 0 it returns its last drafts again, which nothing verifies.
    equal, _ = dflash2.agreement(served.spec, target, changing)
    assert equal >= first - len(PROMPTS)


def test_a_prediction_takes_the_place_of_its_drafts(served):
    served.run(inside.dictate_steps, [3])
    plain = copies.replies(served, PROMPTS, COUNT)
    outcome = copies.replies(served, PROMPTS, COUNT, [plain.tokens[0], None])
    assert outcome.tokens == plain.tokens
    assert outcome.accepted(Source.PREDICTION) == outcome.drafted(Source.PREDICTION) >= 8


def test_its_weights_are_accepted_and_the_loss_of_an_added_one_is_refused(served, target):
    names = drafter_loading.own_tensors(target, served.spec)
    added = [name for name in names if "0.mlp_conv." in name or "selector" in name]
    edits = [{"remove": [name]} for name in added]
    whole, *lacking = served.run(drafter_loading.load, target, dflash2.spec(), edits)
    assert whole.is_clean, whole
    assert len(added) == 5
    for name, outcome in zip(added, lacking, strict=True):
        assert outcome.is_refused_by_us and name in outcome.error, outcome
    for layout in ("nvidia", "speculators"):
        (outcome,) = served.run(drafter_loading.load, target, dflash2.spec(layout))
        assert outcome.is_clean, outcome


def test_a_list_with_fewer_tokens_than_candidates_is_refused(served, target, tmp_path):
    spec = listing(dflash2.spec(), tmp_path, list(range(15)))
    outcome = served.run(configure, target, (), {}, {"speculative_config": spec})
    assert_refused(outcome, "needs 16", "List more")


def test_it_drafts_from_a_listed_vocabulary(target, tmp_path):
    spec = listing(dflash2.spec(), tmp_path)
    with on_vllm_ascend(target, spec, max_num_seqs=2) as engine:
        run = engine.generate(PROMPTS, max_tokens=COUNT, ignore_eos=True)
    dflash2.assert_references(spec, target, run)


def test_it_drafts_for_qwen3_5_under_changing_lengths():
    spec, target = dflash2.spec(adaptive_length=True, num_speculative_tokens=3), family("qwen3.5")
    prompts = [[48 + (7 * place) % 32 for place in range(24)]]
    with on_vllm_ascend(target, spec, max_num_seqs=1) as engine:
        engine.run(inside.dictate_steps, [3, 1, 2])
        run = engine.generate(prompts, max_tokens=COUNT, ignore_eos=True)
    dflash2.assert_references(spec, target, run)


def test_drawn_drafts_are_accepted_in_turn_with_a_lookups():
    spec = dflash2.counting_spec(draft_sample_method="probabilistic", **LOOKUP)
    with on_vllm_ascend(counting.target(), spec, max_num_seqs=2) as engine:
        engine.run(inside.dictate_steps, [3])
        first, again, other = (
            copies.replies(engine, [[9, 5]], 17, salt=salt, temperature=0.02) for salt in "aab"
        )
    assert first.tokens == again.tokens == other.tokens == [counting.reply(5, 17)]
    assert again.accepted(Source.LOOKUP) > 0
    for outcome in (first, other):  # The copies have left nothing in the head's draft logits.
        assert outcome.accepted(Source.METHOD) == outcome.drafted(Source.METHOD) == 12
