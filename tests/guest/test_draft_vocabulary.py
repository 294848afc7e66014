"""A guest restricts vLLM's own speculators to `draft_vocabulary`."""

from pathlib import Path

import pytest

from tests.support import drafter_loading, published, references, tiny_heads
from tests.support.drafting import note_drafts
from tests.support.engines import EngineError
from tests.support.guests import guest
from tests.support.listed import LISTED, assert_reference_drafts, listing
from tests.support.prompts import TINY_PROMPTS
from tests.support.published_engines import FIXED
from tests.support.settings import assert_refused, configure

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("guests' vocabularies")]
DRAWN = {"draft_sample_method": "probabilistic"}


def on_each_rank(engine, function):
    return engine.run(lambda llm: llm.collective_rpc(function))


def check_drafts(target, spec, rows, **options):
    """`rows` has those of each of the drafter's LM heads, over all ranks and with padding."""
    ranks = options.get("tensor_parallel_size", 1)
    with guest(spec, target, max_num_seqs=2, **options) as engine:
        on_each_rank(engine, note_drafts)
        run = engine.generate(TINY_PROMPTS, max_tokens=16, ignore_eos=True)
        sizes = on_each_rank(engine, drafter_loading.head_rows)
        drafts, *others = on_each_rank(engine, lambda worker: dict(worker.drafts))
    assert sizes == [([512 // ranks], [count // ranks for count in rows])] * ranks
    assert run.tokens == references.greedy(target, TINY_PROMPTS, 16)
    assert set(run.tokens[0]) - set(LISTED)  # so the target's head is whole
    assert others == [drafts] * (ranks - 1)
    assert_reference_drafts(spec, target, TINY_PROMPTS[0] + run.tokens[0], drafts["0"])


@pytest.mark.parametrize(
    ("name", "own", "rows"),
    [
        ("eagle", {}, [192]),  # It borrows the target's head.
        ("eagle3", {}, [64]),  # It has a map of its own, to 100 tokens.
        ("eagle3", DRAWN, [64]),
        ("eagle3", {"use_local_argmax_reduction": True}, [64]),
        ("draft_model", DRAWN, [192]),
        ("mtp", {}, [192]),
        ("mlp_speculator", {}, [192] * 4),
    ],
)
def test_drafts_are_the_best_listed_tokens(name, own, rows, tmp_path):
    check_drafts(tiny_heads.target(name), listing(tiny_heads.spec(name) | own, tmp_path), rows)


@pytest.mark.parametrize(
    ("name", "own", "rows"),
    [("eagle", DRAWN, [192]), ("eagle3", {"use_local_argmax_reduction": True}, [64])],
)
def test_under_tensor_parallelism_the_listed_rows_are_shared_out_evenly(name, own, rows, tmp_path):
    spec = listing(tiny_heads.spec(name) | own, tmp_path)
    check_drafts(tiny_heads.target(name), spec, rows, tensor_parallel_size=2)


@pytest.fixture
def idle(shared):
    return shared("idle guest", lambda: guest(None, enforce_eager=True))


@pytest.fixture
def ask_guest(idle):
    """Gives a function that resolves a guest's settings, in the process of an idle engine."""
    target = tiny_heads.target("eagle")

    def ask(spec, **options):
        return idle.run(configure, target, (), {}, options | {"speculative_config": spec})

    return ask


@pytest.mark.parametrize(
    ("name", "own", "options", "words"),
    [
        ("ngram", {}, {}, "(method ngram) has none"),
        ("eagle", {"draft_lm_head_quantization": "fp8"}, {}, "Remove one of the two"),
        ("eagle", {}, {"weight_transfer_config": {"backend": "nccl"}}, "would not restore"),
        ("eagle", {}, {"worker_cls": "tests.support.ablation.Worker"}, "class is unknown"),
        ("eagle", {}, {"scheduler_cls": "their.Scheduler"}, "the scheduler is their.Scheduler"),
    ],
)
def test_what_cannot_take_a_list_is_refused_from_the_config(
    ask_guest, tmp_path, name, own, options, words
):
    spec = tiny_heads.spec(name) | own
    assert ask_guest(spec, **options)[0] != "refused"
    assert_refused(ask_guest(listing(spec, tmp_path), **options), words, "draft_vocabulary")


def test_more_candidates_than_listed_tokens_are_refused(ask_guest, tmp_path):
    spec = FIXED | {"method": "dspark", "model": published.head("deepspec-dspark")}
    spec |= {"dspark_draft_topk": 3}
    assert ask_guest(listing(spec, tmp_path, [5, 6, 7]))[0] != "refused"
    assert_refused(ask_guest(listing(spec, tmp_path, [5, 6])), "dspark_draft_topk is larger")


def test_a_stored_list_of_version_1_opens(ask_guest):
    stored = Path(__file__).parents[1] / "speculation/settings/draft_vocabulary_1.json"
    spec = tiny_heads.spec("eagle") | {"draft_vocabulary": str(stored)}
    assert ask_guest(spec)[0] == ("eagle", 4)


def cut_of_a_quantized_head(llm, input_scale):
    """Returns the largest error in the rows that are cut from a head in transposed int8.

    With an `input_scale`, the whole head also rounds its input, as a static scheme does.
    """
    import torch
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.logits_processor import LogitsProcessor
    from vllm.model_executor.layers.vocab_parallel_embedding import (
        ParallelLMHead,
        UnquantizedEmbeddingMethod,
    )

    from vllm_ascend_spec.guest.drafters import vocabulary

    class Int8(UnquantizedEmbeddingMethod):
        def apply(self, layer, x, bias=None):
            x = (x / input_scale).round() * input_scale if input_scale else x
            return x @ layer.weight.float() / 64

    rows, steps = torch.tensor(LISTED), torch.randint(-127, 128, (512, 128), dtype=torch.int8)
    with set_current_vllm_config(llm.llm_engine.vllm_config):
        head = ParallelLMHead(512, 128, quant_method=Int8())
        head.weight.data = steps.T.contiguous()
        cut = vocabulary._with_rows(LogitsProcessor(512), torch.float32, "cpu", head, rows)
    return float((cut.weight[: len(rows)] - steps[rows] / 64).abs().max())


def test_a_quantized_head_is_cut_unless_its_rows_cannot_be_read(idle):
    assert idle.run(cut_of_a_quantized_head, None) == 0
    with pytest.raises(EngineError, match="gives other logits than the head does"):
        idle.run(cut_of_a_quantized_head, 3)
