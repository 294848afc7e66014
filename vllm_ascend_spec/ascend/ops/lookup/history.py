"""Searches each request's own history, and writes its drafts."""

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
MAX_PARTS = tl.constexpr(64)
_BLOCKS_A_PART = 8  # of upstream's, which hold 256 tokens
_VARYING = ["stride", "slots", "num_sampled", "scores_stride", "requests", "parts", "depth"]


@triton.jit
def _length(total_len: T, slot: T, num_sampled: T) -> T:
    """0 for a request that wants no drafts: padding, or one in the middle of its prefill."""
    return tl.where(tl.load(num_sampled) > 0, tl.load(total_len + slot), 0)


@triton.jit
def _longest_in_tile(row: T, length: T, first: T, depth: T, TILE: tl.constexpr) -> tuple[T, T]:
    """The longest match that ends in this tile, and the place just after it."""
    lanes = tl.arange(0, TILE)
    # A match's lane plus one, or 0. In floats, which the vector cores compare.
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
    token_ids: T, stride: T, slots: T, total_len: T, num_sampled: T, scores: T, scores_stride: T,
    requests: T, parts: T, radix: T, depth: T, shortest: T, NGRAM: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Each part takes every so many tiles of a history, and scores its best match."""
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
        if NGRAM:  # which packs where the match starts, plus one
            score += 1 - best_size
        tl.store(scores + request * scores_stride + part, tl.where(best_size >= shortest, score, 0))


@triton.jit(do_not_specialize=[*_VARYING, "radix", "count", "capacity", "buckets"])
def write_drafts(
    token_ids: T, stride: T, slots: T, total_len: T, num_sampled: T, scores: T, scores_stride: T,
    requests: T, parts: T, radix: T, depth: T, last_sampled: T, drafts: T, count: T, num_valid: T,
    sizes: T, corpus: T, capacity: T, table_words: T, buckets: T,
    NGRAM: tl.constexpr, HAS_CORPUS: tl.constexpr, MULTIPLIER: tl.constexpr,
) -> None:  # fmt: skip
    """Continues the best match, or a longer one in the corpus. Leaves the best score first."""
    for request in range(tl.program_id(0), requests, tl.num_programs(0)):
        slot = tl.load(slots + request).to(tl.int64)
        row, length = token_ids + slot * stride, _length(total_len, slot, num_sampled + request)
        own, lanes = scores + request * scores_stride, tl.arange(0, MAX_PARTS)
        score = tl.max(tl.load(own + lanes, mask=lanes < parts, other=0), axis=0)
        tl.store(own, score)
        size, start = (score // radix).to(tl.int32), (score % radix).to(tl.int32)
        if NGRAM:
            start += size - 1
        found = tl.where(score > 0, tl.minimum(length - start, count), 0)
        if HAS_CORPUS:
            shared_size, shared_start, shared_found = best_reply(
                corpus, capacity, table_words, buckets, row, length, depth, count, MULTIPLIER
            )
            found = tl.where(shared_size > size, shared_found, found)
        for step in range(count):
            token = tl.load(last_sampled + slot)
            if step < found:
                if HAS_CORPUS:
                    if shared_size > size:
                        token = tl.load(corpus + shared_start + step).to(tl.int64)
                    else:
                        token = tl.load(row + start + step).to(tl.int64)
                else:
                    token = tl.load(row + start + step).to(tl.int64)
            tl.store(drafts + request * count + step, token)
        if not NGRAM:
            tl.store(num_valid + request, found)
            if HAS_CORPUS:
                size = tl.maximum(size, shared_size)
            tl.store(sizes + request, size)


class Search:
    """Plans the two launches. `blocks` only says how many cores a history deserves."""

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
        self._requests, self._is_ngram = len(slots), is_ngram
        self._parts = min(cdiv(blocks, _BLOCKS_A_PART), MAX_PARTS.value)
        self._given = (
            *(token_ids, token_ids.stride(0), slots, total_len, num_sampled),
            *(scores, scores.stride(0), self._requests, self._parts, radix),
        )

    def scan(self, shortest: int, depth: int) -> None:
        grid = (min(runtime.current().compute_units(), self._requests * self._parts),)
        scan_history[grid](*self._given, depth, shortest, NGRAM=self._is_ngram, TILE=TILE)

    def draft(
        self,
        last_sampled: Tensor,
        drafts: Tensor,
        counts: tuple[Tensor | None, Tensor | None] = (None, None),  # of drafts, and matched tokens
        corpus: Tensor | None = None,
        table: Tensor | None = None,
        depth: int = 0,
        multiplier: int = 0,
    ) -> None:
        shared: tuple[Any, ...] = (None, 0, None, 0)
        if corpus is not None and table is not None:
            assert table.shape[2] == SLOTS.value
            shared = (corpus, len(corpus), table.view(torch.int32), table.shape[1])
        write_drafts[(min(runtime.current().compute_units(), self._requests),)](
            *(*self._given, depth, last_sampled, drafts, drafts.shape[1], *counts, *shared),
            NGRAM=self._is_ngram,
            HAS_CORPUS=corpus is not None,
            MULTIPLIER=multiplier,
        )
