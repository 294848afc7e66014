"""Predicted outputs and `with_lookup` around vLLM's own speculators and sampler, as on CUDA."""

import pytest
import torch
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache

from tests.support import checkpoints, copies, counting, inside, references, tiny_heads
from tests.support.checkpoints import tiny
from tests.support.copies import edited, replies
from tests.support.engines import EngineError
from tests.support.guests import TARGET, guest
from tests.support.prompts import TINY_PROMPTS
from vllm_ascend_spec.ascend.runtime.emulator import audit, plain_operators
from vllm_ascend_spec.guest.one_hot import one_hot_draft_logits
from vllm_ascend_spec.speculation.tuner.sources import Source

pytestmark = pytest.mark.xdist_group("guests")
slow = pytest.mark.slow
COUNT = 26
LOOKUP = {"with_lookup": True, "suffix_decoding_corpus_tokens": 1024}


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_only_a_fixed_tokens_logits_are_one_hot_and_only_for_a_while(dtype, sharded):
    cache = DraftLogitsCache(3, 2, 5, dtype=dtype, fill=0.0, device=torch.device("cpu"))
    drawn = cache.values.copy_(torch.randn(3, 2, 5)).clone()
    tokens = torch.tensor([[1, 2], [3, 4], [0, -1]])
    is_fixed = torch.tensor([[True, True], [False, True], [False, False]])
    fixed = {(0, 0): 1, (0, 1): 2, (1, 1): 4}  # (row, step) -> token
    if sharded:  # This rank holds slot 1 in its first row, and slot 2 in its last.
        cache.row_mapping = torch.tensor([-1, 0, 2])
        cache.inverse_row_mapping = torch.tensor([1, -1, 2])
        fixed = {(0, 1): 4}
    with audit.observe(counts := audit.StepCounts()), one_hot_draft_logits(cache, tokens, is_fixed):
        during = cache.values.clone()
    assert not counts.waits and not plain_operators.unlisted
    for place in ((row, step) for row in range(3) for step in range(2)):
        if place not in fixed:
            assert torch.equal(during[place], drawn[place])
            assert torch.equal(cache.values[place], drawn[place])
            continue
        for temperature in (0.01, 2):  # vLLM's lowest and highest
            probabilities = (during[place].float() / temperature).softmax(dim=0)
            assert torch.equal(probabilities, torch.eye(5)[fixed[place]])
        assert not cache.values[place].float().exp().any()


@slow
@pytest.mark.parametrize("name", ["ngram", "suffix", "eagle", "eagle3", "mlp_speculator"])
@pytest.mark.parametrize("asynchronous", [True, False])
def test_a_prediction_drafts_under_every_method(name, asynchronous):
    right = references.greedy(tiny(TARGET), TINY_PROMPTS, COUNT)
    spec = tiny_heads.spec(name) | (
        {"suffix_decoding_corpus_tokens": 64} if name == "suffix" else {}
    )
    with guest(spec, async_scheduling=asynchronous) as engine:
        outcome = replies(engine, TINY_PROMPTS, COUNT, [right[0], edited(right[1], 400)])
    assert outcome.tokens == right
    whole, changed = (output.outputs[0].spec_decode_metrics for output in outcome.run.outputs)
    assert (whole.accepted_prediction_tokens, whole.rejected_prediction_tokens) == (20, 0)
    assert 20 > changed.accepted_prediction_tokens > 5


def counting_head(folder, **own):
    checkpoints.write(folder, counting.CONFIG, counting.eagle())
    return {"method": "eagle", "model": str(folder), "num_speculative_tokens": 2} | LOOKUP | own


@slow
@pytest.mark.parametrize("draws", ["greedy", "probabilistic"])
def test_a_wide_lookup_leaves_the_head_its_own_passes_and_its_drafts(tmp_path, draws):
    spec = counting_head(tmp_path, draft_sample_method=draws)
    graphs = {"decode_cudagraph_capture_request_sizes": [1, 4]}
    with guest(spec, counting.target(), max_num_seqs=4, compilation_config=graphs) as engine:
        engine.run(inside.dictate_steps, [11])
        first, again = (replies(engine, [[5]], 25, salt="a") for _ in range(2))
        passes = engine.run(copies.passes_of_the_head, [5])
    assert first.tokens == again.tokens == [counting.reply(5, 25)]
    # Each step has 11 rows for drafts, but the filler after the head's two is not counted.
    assert first.accepted(Source.METHOD) == first.run.drafted == 16 and passes == 2
    assert again.accepted(Source.LOOKUP) > 11 and again.report["steps"] < 5


@slow
def test_vllms_sampler_is_unbiased_beside_drawn_drafts_but_only_with_one_hot_logits():
    options = {"enforce_eager": True, "skip_tokenizer_init": True}
    with guest(copies.chain_spec(), copies.chain_target(), **options) as engine:
        assert copies.p_value_with_copied_and_drawn_drafts(engine, 200) > 1e-3
        engine.run(copies.keep_the_drafters_logits)
        assert copies.p_value_with_copied_and_drawn_drafts(engine, 64) < 1e-3


@slow
@pytest.mark.parametrize(
    ("spec", "options", "words"),
    [
        ({"method": "ngram"}, {}, "no drafter to put a lookup beside"),
        ({"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2}, {}, "lossy"),
        ({}, {"scheduler_cls": "vllm.v1.core.sched.async_scheduler.AsyncScheduler"}, "scheduler"),
    ],
)
def test_a_lookup_that_cannot_be_had_is_refused_with_its_cause(spec, options, words):
    spec = tiny_heads.spec(spec.get("method", "eagle")) | spec | LOOKUP
    with pytest.raises(EngineError, match=f"with_lookup cannot be used here, because .*{words}"):
        guest(spec, **options)


@slow
def test_under_lossy_verification_a_prediction_cannot_steer_the_reply():
    lossy = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 5}
    with guest(tiny_heads.spec("eagle") | lossy, enforce_eager=True) as engine:
        plain = replies(engine, [[9, 8, 7]], 9)
        predicted = replies(engine, [[9, 8, 7]], 9, [[plain.tokens[0][0], *[400] * 9]])
    assert predicted.tokens == plain.tokens and plain.run.accepted > 0
