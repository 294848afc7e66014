"""Stand-ins for the kernels that draft from a request's own history: n-gram and suffix."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator
from vllm.v1.worker.gpu.spec_decode.suffix.speculator import SuffixSpeculator

from vllm_ascend_spec import upstream
from vllm_ascend_spec.kernels.bookkeeping import corpus
from vllm_ascend_spec.kernels.bookkeeping.stand_in import in_place, joint_trial, stands_in_for
from vllm_ascend_spec.kernels.bookkeeping.world import (
    LENGTH,
    SLOTS,
    K,
    World,
    ints,
)
from vllm_ascend_spec.kernels.rows import count_to, read

_NGRAM = "spec_decode.ngram.speculator."
_SUFFIX = "spec_decode.suffix.speculator."


def _longest_match(tokens: Tensor, lengths: Tensor, depth: int) -> tuple[Tensor, Tensor]:
    """The longest earlier occurrence of each row's ending: its length (0 if none), and the place
    just after it. The latest of equals wins."""
    width = tokens.shape[1]
    places = count_to(width, tokens).int()
    tail_places = lengths[:, None] - 1 - count_to(depth, tokens)
    tail = tokens.gather(1, tail_places.clamp(0, width - 1))
    shifted = torch.nn.functional.pad(tokens, (depth, 0), value=-1)
    alive = places < lengths[:, None]
    sizes = torch.zeros_like(tokens)
    for back in range(depth):
        start = depth - 1 - back
        alive &= shifted[:, start : start + width] == tail[:, back, None]
        sizes += alive
    best = (sizes * width + places).amax(dim=1).long()
    return best // width, best % width


def _store_scores(scratch: Tensor, scores: Tensor) -> None:
    """Upstream keeps a best score for each block of the history; one holds them all here."""
    scratch[: len(scores)].zero_()
    scratch[: len(scores), 0] = scores


def ngram_match(scores: Tensor, max_model_len: int) -> Tensor:
    """Where the drafts start in the history, from the scan's packed scores. 0 means no match."""
    packed = (scores.amax(dim=1) - 1).clamp(min=0)
    return packed // (max_model_len + 1) + packed % (max_model_len + 1)


def _continuation(
    token_ids: Tensor, slots: Tensor, starts: Tensor, total_len: Tensor, count: int
) -> Tensor:
    places = starts[:, None] + count_to(count, slots)
    found = (starts[:, None] > 0) & (places < total_len[slots, None])
    return read(token_ids, slots[:, None], places).long().where(found, -1)


@stands_in_for(_NGRAM + "_ngram_scan_kernel")
def ngram_scan(
    grid: tuple[int, int],
    token_ids: Tensor,
    token_ids_stride: int,
    slots: Tensor,
    total_len: Tensor,
    num_sampled: Tensor,
    scratch: Tensor,
    scratch_stride: int,
    max_model_len: int,
    min_n: int,
    max_n: int,
    max_n_padded: int,
    block: int,
    **launch_options: Any,
) -> None:
    size, end = _longest_match(token_ids[slots][:, : grid[1] * block], total_len[slots], max_n)
    packed = size * (max_model_len + 1) + end - size + 1
    _store_scores(scratch, packed * ((size >= min_n) & (num_sampled > 0)))


@stands_in_for(_NGRAM + "_ngram_finalize_kernel")
def ngram_finalize(
    grid: tuple[int],
    token_ids: Tensor,
    token_ids_stride: int,
    slots: Tensor,
    total_len: Tensor,
    num_sampled: Tensor,
    last_sampled: Tensor,
    scratch: Tensor,
    scratch_stride: int,
    drafts: Tensor,
    max_model_len: int,
    blocks: int,
    *constants: int,
    **launch_options: Any,
) -> None:
    starts = ngram_match(scratch[: len(slots), :blocks], max_model_len)
    found = _continuation(token_ids, slots, starts, total_len, drafts.shape[1])
    torch.where(found >= 0, found, last_sampled[slots, None], out=drafts[: len(slots)])


@stands_in_for(_SUFFIX + "_suffix_local_scan_kernel")
def suffix_scan(
    grid: tuple[int, int],
    token_ids: Tensor,
    token_ids_stride: int,
    slots: Tensor,
    total_len: Tensor,
    num_sampled: Tensor,
    scratch: Tensor,
    scratch_stride: int,
    radix: int,
    MAX_DEPTH: int,
    BLOCK: int,
    **launch_options: Any,
) -> None:
    size, end = _longest_match(token_ids[slots][:, : grid[1] * BLOCK], total_len[slots], MAX_DEPTH)
    _store_scores(scratch, (size * radix + end) * ((size > 0) & (num_sampled > 0)))


@stands_in_for(_SUFFIX + "_suffix_finalize_kernel")
def suffix_finalize(
    grid: tuple[int],
    token_ids: Tensor,
    token_ids_stride: int,
    slots: Tensor,
    total_len: Tensor,
    num_sampled: Tensor,
    last_sampled: Tensor,
    scratch: Tensor,
    scratch_stride: int,
    blocks: int,
    radix: int,
    corpus_tokens: Tensor,
    corpus_len: int,
    table: Tensor,
    drafts: Tensor,
    num_valid: Tensor,
    *adaptive_verification_state: Tensor,
    HAS_CORPUS: bool,
    HASH_MUL: int,
    MAX_DEPTH: int,
    **constants: Any,
) -> None:
    requests, count = len(slots), drafts.shape[1]
    packed = scratch[:requests, :blocks].amax(dim=1)
    found = _continuation(token_ids, slots, packed % radix, total_len, count)
    if HAS_CORPUS:
        places = total_len[slots, None] - 1 - count_to(max(MAX_DEPTH, corpus.LONG_KEY), slots)
        tail = read(token_ids, slots[:, None], places).where(places >= 0, -2)
        size, voted = corpus.draft(corpus_tokens, table, tail, MAX_DEPTH, count, HASH_MUL)
        found = torch.where((size > packed // radix)[:, None], voted, found)
    valid = (found >= 0) & (num_sampled > 0)[:, None]
    torch.where(valid, found, last_sampled[slots, None], out=drafts[:requests])
    num_valid[:requests] = valid.sum(dim=1)


def _speculator(kind: type, w: World, **options: int) -> Any:
    spec = SimpleNamespace(num_speculative_tokens=K, enable_adaptive_verification=False, **options)
    config = SimpleNamespace(
        speculative_config=spec,
        scheduler_config=SimpleNamespace(max_num_seqs=SLOTS),
        model_config=SimpleNamespace(max_model_len=LENGTH),
    )
    states = SimpleNamespace(
        all_token_ids=SimpleNamespace(gpu=w.tokens),
        total_len=SimpleNamespace(gpu=w.total_len),
        prompt_len=SimpleNamespace(np=w.prompt_len.cpu().numpy()),
        req_id_to_index={str(slot): slot for slot in range(SLOTS)},
    )
    upstream.allow_lookup_speculators_without_triton()
    return kind(config, w.tokens.device, states)


def _propose(speculator: Any, w: World) -> torch.Tensor:
    outcome = (w.num_sampled, w.num_rejected, w.last_sampled)
    return speculator.propose(w.batch(), None, None, None, None, *outcome, None, None, None)


@joint_trial("ngram")
def _(seed: int, where: torch.device, ours: bool) -> Any:
    w, shortest = World(seed).to(where), int(ints(4, low=1))
    sizes = {"prompt_lookup_min": shortest, "prompt_lookup_max": shortest + int(ints(4))}
    with in_place([ngram_scan, ngram_finalize] * ours):
        speculator = _speculator(NgramGPUSpeculator, w, **sizes)
        return _propose(speculator, w), speculator.scratch.amax(dim=1)


@joint_trial("suffix")
def _(seed: int, where: torch.device, ours: bool) -> Any:
    w = World(seed).to(where)
    with in_place([suffix_scan, suffix_finalize, corpus.ingest] * ours):
        speculator = _speculator(
            SuffixSpeculator,
            w,
            suffix_decoding_max_tree_depth=(3, 8)[int(ints(2))],
            suffix_decoding_corpus_tokens=(0, 20, 300, 300)[int(ints(4))],
            suffix_decoding_max_cached_requests=9,
        )
        for _ in range(3):
            speculator.on_requests_finished(set(map(str, range(SLOTS))))
            w.tokens.copy_(ints(3, SLOTS, LENGTH))
        state = (speculator.corpus, speculator.table, speculator.corpus_head)
        return _propose(speculator, w), speculator.num_valid, state
