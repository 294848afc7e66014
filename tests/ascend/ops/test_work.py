"""Verification costs what the batch holds."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.verification import BODIES, delivered, ragged_rows, random_batch, settings
from vllm_ascend_spec.ascend.ops import workspace
from vllm_ascend_spec.ascend.ops.fallbacks.logits import apply_top_k_top_p
from vllm_ascend_spec.ascend.ops.operators.top_k_top_p import top_k_top_p
from vllm_ascend_spec.ascend.ops.verify import Rule, ascend_body, ascend_kernels, torch_body
from vllm_ascend_spec.ascend.runtime.emulator import audit, plain_operators, torch_api

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
every_rule = pytest.mark.parametrize("rule", Rule, ids=lambda rule: rule.name)
VOCAB = 211
ONE_DRAFTS = [1] * 9 + [16] + [1] * 8  # 33 rows, on a grid of 288


class RowsOfLogits(TorchDispatchMode):
    """How many rows each result over the vocabulary has."""

    def __init__(self):
        super().__init__()
        self.counts = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            if tensor.dim() > 1 and tensor.shape[-1] == VOCAB:
                self.counts.add(tensor.numel() // VOCAB)
        return result


@every_rule
@pytest.mark.parametrize(("on_host", "worked_on"), [(True, 33), (False, 288)])
def test_plain_operators_work_on_the_rows_held(rule, on_host, worked_on):
    rows = ragged_rows(ONE_DRAFTS, VOCAB, on_host)
    sampling = settings(18, VOCAB, top_p=0.9, rule=rule, draft_logits=torch.randn(18, 15, VOCAB))
    with RowsOfLogits() as seen:
        verdict = torch_body.verify(rows, sampling)
    assert seen.counts == {worked_on}
    assert delivered(verdict) == delivered(BODIES["cpp"](rows, sampling))


def test_parts_are_cut_by_the_rows_held(monkeypatch):
    monkeypatch.setattr(workspace, "LOGITS_AT_ONCE", 20 * VOCAB)
    rows, sampling = ragged_rows(ONE_DRAFTS, VOCAB, True), settings(18, VOCAB)
    with RowsOfLogits() as seen:
        verdict = torch_body.verify(rows, sampling)
    assert seen.counts == {9, 20, 4}
    assert delivered(verdict) == delivered(BODIES["cpp"](rows, sampling))


def test_chosen_requests_keep_their_sizes():
    rows, sampling = ragged_rows([1, 4, 2, 3], VOCAB, True), settings(4, VOCAB, temperature=0)
    chosen, whole = rows.of_requests(np.array([3, 0])), delivered(torch_body.verify(rows, sampling))
    assert chosen.sizes.tolist() == [3, 1]
    assert delivered(torch_body.verify(chosen, sampling)) == [whole[3], whole[0]]


@every_rule
@pytest.mark.parametrize("full_drafts", [False, True])
def test_plain_operators_never_wait_and_keep_to_ascends(rule, full_drafts, monkeypatch):
    monkeypatch.setattr(plain_operators, "unlisted", set())
    counts, batch = audit.StepCounts(), random_batch(1, rule, full_drafts, dtype=torch.bfloat16)
    with torch.inference_mode(), audit.observe(counts):
        torch_body.verify(*batch)
    assert counts.launches["copy"] == 1 and not counts.waits and not plain_operators.unlisted


@every_rule
def test_without_sizes_a_captured_verification_serves_another_batch(rule):
    rows, other = (ragged_rows(sizes, VOCAB, False) for sizes in ([4, 1, 2], [2, 1, 4]))
    sampling, graph = settings(3, VOCAB, top_k=9, rule=rule), torch_api.NPUGraph()
    with torch_api.graph(graph):
        verdict = torch_body.verify(rows, sampling)
    for captured, new in zip(rows[:6], other[:6], strict=True):
        captured.copy_(new)
    graph.replay()
    assert delivered(verdict) == delivered(BODIES["cpp"](other, sampling))


@pytest.mark.parametrize(("top_k", "top_p"), [(50, 1), (1025, 0.9), (4000, 1), (None, 0.9)])
def test_any_top_k_or_top_p_is_one_call_of_the_vendors_operator_and_no_sort(top_k, top_p):
    rows, sampling = ragged_rows([3, 1], 4099, False), settings(2, 4099, 1, top_k, top_p)
    counts = audit.StepCounts()
    with torch.inference_mode(), audit.observe(counts):
        torch_body.verify(rows, sampling)
        apply_top_k_top_p(rows.logits[:2], top_k and sampling.top_k, sampling.top_p)
    ordering = {name: n for name, n in counts.launches.items() if "sort" in name or "top" in name}
    assert ordering == {"ascend_spec_host::top_k_top_p.default": 2}


def test_equal_logits_that_the_operator_parts_are_kept_together():
    logits, top_p = torch.tensor([[2.0, 2.0, 0.0, 2.0, 2.0]]), torch.tensor([0.4])
    parted = top_k_top_p(logits, top_p, torch.tensor([5]).int())
    assert parted.isfinite().tolist() == [[False, False, False, True, True]]
    assert apply_top_k_top_p(logits, None, top_p).tolist() == [[2, 2, -torch.inf, 2, 2]]


@pytest.fixture
def tiles_by_core(monkeypatch):
    """What Triton's programs read through `load_tile`, with small tiles."""
    tiles, load_tile = Counter(), ascend_kernels.load_tile

    def counted(*args):
        tiles[tl.program_id(0).handle.data.item()] += 1
        return load_tile(*args)

    monkeypatch.setattr(ascend_kernels, "load_tile", counted)
    monkeypatch.setattr(ascend_body, "TILE", 16)
    return tiles


@pytest.mark.parametrize("on_host", [True, False])
def test_triton_gives_every_core_an_equal_share_of_the_rows_held(tiles_by_core, on_host):
    rows = ragged_rows([1, 1, 8, 1, 1], 160, on_host)
    sampling = settings(5, 160, temperature=0, any_sampled=False)
    verdict = ascend_body.verify(rows, sampling, cores=40)
    assert tiles_by_core == dict.fromkeys(range(40), 3)
    assert delivered(verdict) == delivered(BODIES["cpp"](rows, sampling))


def test_triton_reads_no_row_past_a_missing_draft(tiles_by_core):
    rows = ragged_rows([8] * 4, 160, False)
    rows.inputs[[1, 8 + 3, 8 + 6, 16 + 1, 24 + 7]] = -1
    sampling = settings(4, 160, temperature=0, any_sampled=False)
    verdict = ascend_body.verify(rows, sampling, cores=40)
    assert verdict.rows_read.tolist() == [1, 3, 1, 7]
    assert tiles_by_core == dict.fromkeys(range(40), 3)
    assert delivered(verdict) == delivered(BODIES["cpp"](rows, sampling))


def test_triton_searches_for_cutoffs_on_a_core_for_each_row_held(tiles_by_core):
    rows = ragged_rows([1, 1, 1, 4, 1, 1], 16, False)
    ascend_body.verify(rows, settings(6, 16, min_p=0.1), cores=12)
    assert tiles_by_core == dict.fromkeys(range(9), 2)  # its row's peak, and then its draw


@every_rule
@pytest.mark.parametrize("cores", [1, 3, 40])
def test_triton_gives_the_same_tokens_however_rows_are_cut(tiles_by_core, rule, cores):
    rows, sampling = random_batch(4, rule, full_drafts=True, vocab=70, filters=False)
    sampling = replace(sampling, min_p=sampling.min_p + 0.001)
    verdict = ascend_body.verify(rows, sampling, cores)
    assert delivered(verdict) == delivered(BODIES["cpp"](rows, sampling))
