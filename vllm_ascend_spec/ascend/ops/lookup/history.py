"""Triton kernels that search each request's own history and write its draft tokens."""

from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor
from vllm.utils.math_utils import cdiv

from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.ops.lookup.corpus import SLOTS, best_reply

T: TypeAlias = tl.tensor
TILE = 2048  # tokens in the on-chip buffer at a time
MAX_PARTS = tl.constexpr(64)  # the most tasks that share the search of one history
_BLOCKS_PER_PART = 8  # in vLLM's blocks of 256 tokens
# Triton must not specialize on these arguments, or a new batch could compile the kernels again.
_VARYING = ["stride", "slots", "num_sampled", "scores_stride", "requests", "parts", "depth"]


@triton.jit
def _length(total_len: T, slot: T, num_sampled: T) -> T:
    """Returns the history's length, or 0 for padding and for a request still in its prefill."""
    return tl.where(tl.load(num_sampled) > 0, tl.load(total_len + slot), 0)


@triton.jit
def _longest_in_tile(row: T, length: T, first: T, depth: T, TILE: tl.constexpr) -> tuple[T, T]:
    """Returns the length of the longest match that ends in this tile, and the place after it."""
    lanes = tl.arange(0, TILE)
    # A lane holds its index plus one while it still matches, and 0 afterwards. The values are
    # floats, because those are what the vector cores compare.
    alive = (lanes + 1).to(tl.float32)
    alive = tl.where(alive <= (length - first).to(tl.float32), alive, 0.0)
    size, latest = 0, 0
    for back in range(tl.minimum(depth, length)):
        if size == back:  # Triton has no `break`
            places = first - 1 - back + lanes
            tokens = tl.load(row + places, mask=(places >= 0) & (places < length), other=-1)
            alive = tl.where(tokens == tl.load(row + length - 1 - back), alive, 0.0)
            lane = tl.max(alive, axis=0).to(tl.int32) - 1
            size, latest = tl.where(lane >= 0, size + 1, size), tl.where(lane >= 0, lane, latest)
    return size, first + latest


@triton.jit(do_not_specialize=[*_VARYING, "radix", "shortest"])
def scan_history(
    token_ids: T,  # [slots, stride]
    stride: T,
    slots: T,  # [requests]
    total_len: T,
    num_sampled: T,  # [requests]
    scores: T,  # [requests, scores_stride]; receives one score for each part
    scores_stride: T,
    requests: T,
    parts: T,
    radix: T,  # a score is the match length times this, plus a place
    depth: T,  # the longest match to look for
    shortest: T,  # the shortest match that counts
    NGRAM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Scores the best match in each part of each history. A part is every `parts`-th tile."""
    for task in range(tl.program_id(0), requests * parts, tl.num_programs(0)):
        request, part = task % requests, task // requests
        slot = tl.load(slots + request).to(tl.int64)
        length = _length(total_len, slot, num_sampled + request)
        best_size, best_end = 0, 0
        for first in range(part * TILE, length, parts * TILE):
            size, end = _longest_in_tile(token_ids + slot * stride, length, first, depth, TILE)
            best_end = tl.where(size >= best_size, end, best_end)
            best_size = tl.maximum(size, best_size)
        score = tl.cast(best_size, tl.int64) * radix + best_end
        if NGRAM:  # n-gram's score holds the match's start plus one, not its end
            score += 1 - best_size
        tl.store(scores + request * scores_stride + part, tl.where(best_size >= shortest, score, 0))


@triton.jit(do_not_specialize=[*_VARYING, "radix", "count", "capacity", "buckets"])
def write_drafts(
    token_ids: T,
    stride: T,
    slots: T,
    total_len: T,
    num_sampled: T,
    scores: T,
    scores_stride: T,
    requests: T,
    parts: T,
    radix: T,
    depth: T,
    last_sampled: T,  # [slots]
    drafts: T,  # [requests, count]
    count: T,
    num_valid: T,  # [requests]; receives the number of draft tokens found. N-gram passes None
    sizes: T,  # [requests]; receives the match length. N-gram passes None
    corpus: T,
    capacity: T,
    table_words: T,
    buckets: T,
    NGRAM: tl.constexpr,
    HAS_CORPUS: tl.constexpr,
    MULTIPLIER: tl.constexpr,
) -> None:
    """Drafts from each request's best match, or from the corpus if the match there is longer.

    It leaves the best score in column 0 of `scores`, and pads with the last sampled token.
    """
    for request in range(tl.program_id(0), requests, tl.num_programs(0)):
        slot = tl.load(slots + request).to(tl.int64)
        row, length = token_ids + slot * stride, _length(total_len, slot, num_sampled + request)
        own_scores, lanes = scores + request * scores_stride, tl.arange(0, MAX_PARTS)
        score = tl.max(tl.load(own_scores + lanes, mask=lanes < parts, other=0), axis=0)
        tl.store(own_scores, score)
        size, start = (score // radix).to(tl.int32), (score % radix).to(tl.int32)
        if NGRAM:
            start += size - 1
        found = tl.where(score > 0, tl.minimum(length - start, count), 0)
        if HAS_CORPUS:
            corpus_match, corpus_start, corpus_found = best_reply(
                corpus, capacity, table_words, buckets, row, length, depth, count, MULTIPLIER
            )
            found = tl.where(corpus_match > size, corpus_found, found)
        for step in range(count):
            token = tl.load(last_sampled + slot)
            if step < found:
                if HAS_CORPUS:
                    if corpus_match > size:
                        token = tl.load(corpus + corpus_start + step).to(tl.int64)
                    else:
                        token = tl.load(row + start + step).to(tl.int64)
                else:
                    token = tl.load(row + start + step).to(tl.int64)
            tl.store(drafts + request * count + step, token)
        if not NGRAM:
            tl.store(num_valid + request, found)
            if HAS_CORPUS:
                size = tl.maximum(size, corpus_match)
            tl.store(sizes + request, size)


class Search:
    """Launches the two kernels for one batch.

    `blocks` only sets how many parts a history is split into. All of it is searched regardless.
    """

    def __init__(
        self,
        token_ids: Tensor,
        slots: Tensor,
        total_len: Tensor,
        num_sampled: Tensor,
        scores: Tensor,
        blocks: int,
        radix: int,
        *,
        is_ngram: bool,
    ) -> None:
        self._requests = len(slots)
        self._is_ngram = is_ngram
        self._parts = min(cdiv(blocks, _BLOCKS_PER_PART), MAX_PARTS.value)
        self._common_arguments = (
            token_ids,
            token_ids.stride(0),
            slots,
            total_len,
            num_sampled,
            scores,
            scores.stride(0),
            self._requests,
            self._parts,
            radix,
        )

    def scan(self, shortest: int, depth: int) -> None:
        grid = (min(runtime.current().compute_units(), self._requests * self._parts),)
        scan_history[grid](
            *self._common_arguments, depth, shortest, NGRAM=self._is_ngram, TILE=TILE
        )

    def draft(
        self,
        last_sampled: Tensor,
        drafts: Tensor,
        num_valid: Tensor | None = None,
        match_sizes: Tensor | None = None,
        corpus: Tensor | None = None,
        table: Tensor | None = None,
        depth: int = 0,
        multiplier: int = 0,
    ) -> None:
        corpus_arguments: tuple[Any, ...] = (None, 0, None, 0)
        if corpus is not None and table is not None:
            assert table.shape[2] == SLOTS.value
            corpus_arguments = (corpus, len(corpus), table.view(torch.int32), table.shape[1])
        write_drafts[(min(runtime.current().compute_units(), self._requests),)](
            *self._common_arguments,
            depth,
            last_sampled,
            drafts,
            drafts.shape[1],
            num_valid,
            match_sizes,
            *corpus_arguments,
            NGRAM=self._is_ngram,
            HAS_CORPUS=corpus is not None,
            MULTIPLIER=multiplier,
        )
