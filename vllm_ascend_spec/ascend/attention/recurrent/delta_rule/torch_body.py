"""The gated delta rule in plain operators: chunks of rows as matrix products.

The form is that of Yang, Kautz and Hatamizadeh, "Gated Delta Networks" (2024), section 3.
"""

from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_ascend_spec.ascend.attention.recurrent.delta_rule.batch import Batch, Span, key_heads
from vllm_ascend_spec.speculation.tensors import count_to

_CHUNK = 64  # rows
# These bound the memory, at about 0.2 GiB for 48 heads of 128.
_REQUESTS_AT_ONCE, _ROWS_AT_ONCE = 16, 512


class _Rows(NamedTuple):
    """[requests, rows] each."""

    places: Tensor
    is_absent: Tensor

    def of(self, table: Tensor) -> Tensor:
        """An absent row is zeros, which leave a state as it is."""
        found = table.index_select(0, self.places.flatten()).unflatten(0, self.places.shape)
        return found.masked_fill_(self.is_absent[..., None], 0)


class _Part(NamedTuple):
    """Adjacent requests that are computed together."""

    slots: Tensor
    is_new: Tensor
    pending: _Rows  # in the rings
    pieces: list[tuple[_Rows, Tensor]]  # of the step's rows, and where each one's output goes
    is_prefill: bool


def _parts(batch: Batch, tokens: int, ring: int) -> Iterator[_Part]:
    first, drafts = 0, batch.most_drafts
    for is_prefill, members in groupby(batch.most_rows, lambda rows: rows > drafts + 1):
        end, at_once = first + len(list(members)), 1 if is_prefill else _REQUESTS_AT_ONCE
        for some in (slice(n, min(n + at_once, end)) for n in range(first, end, at_once)):
            span, most = batch.spans[some].long()[:, :, None], max(batch.most_rows[some])
            slots, back = span[:, Span.SLOT], count_to(drafts, span)
            in_rings = slots * ring + (span[:, Span.SETTLED] + back) % ring
            pieces, cuts = [], [0, *range(1, most, _ROWS_AT_ONCE), most]
            for start, stop in pairwise(cuts):
                count = stop - start
                steps = start + count_to(count + (-count % _CHUNK if count > _CHUNK else 0), span)
                places, is_absent = span[:, Span.START] + steps, steps >= span[:, Span.SIZE]
                rows = _Rows(places.clamp(max=tokens - 1), is_absent)
                pieces.append((rows, torch.where(is_absent, tokens, places).flatten()))
            is_new = span[:, Span.SETTLED, :, None, None] == 0
            pending = _Rows(in_rings, back >= span[:, Span.PENDING])
            yield _Part(slots[:, 0].contiguous(), is_new, pending, pieces, is_prefill)
        first = end


class _Masks(NamedTuple):
    """[chunk, chunk] each, as floats."""

    own: Tensor
    up_to: Tensor  # a row, and those before it
    before: Tensor
    halves: list[Tensor]  # what joins two diagonal blocks of 1, 2, 4, ... rows


def _masks(size: int, like: Tensor) -> _Masks:
    row, column = count_to(size, like)[:, None], count_to(size, like)
    blocks = [(row // 2**n == column // 2**n).float() for n in range((size - 1).bit_length() + 1)]
    before = (column < row).float()
    halves = [(both - one) * before for one, both in pairwise(blocks)]
    return _Masks(blocks[0], blocks[0] + before, before, halves)


def _advance(state: Tensor, rows: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """Takes [requests, rows, width]. Returns [requests, rows, heads, size], and the new state."""
    (_, heads, key_size, value_size), chunk = state.shape, min(rows.shape[1], _CHUNK)
    if chunk not in batch.shared:
        batch.shared[chunk] = _masks(chunk, rows)
    masks, groups = batch.shared[chunk], key_heads(rows[0], state)
    sizes = [groups * key_size] * 2 + [heads * value_size, heads, heads]

    def by_head(x: Tensor, count: int) -> Tensor:
        """[chunks, requests, heads, chunk, size]"""
        x = x.unflatten(2, (count, 1, -1)).expand(-1, -1, -1, heads // count, -1).flatten(2, 3)
        return x.unflatten(1, (-1, chunk)).permute(1, 0, 3, 2, 4).contiguous()

    counts = (groups, groups, heads, heads, heads)
    query, key, value, decay, strength = map(by_head, rows.split(sizes, dim=2), counts)
    # Summed from each row on: a difference of two long sums would lose a short one's digits.
    between = (decay * masks.before).cumsum(dim=-2).exp() * masks.up_to
    since_start = decay.cumsum(dim=-2).exp()

    # The inverse of (1 + overlaps), by doubling its diagonal blocks. A power series would overflow.
    overlaps = (key * strength) @ key.mT * between
    inverse = masks.own - overlaps * masks.halves[0] if masks.halves else torch.ones_like(overlaps)
    for half in masks.halves[1:]:
        inverse = inverse - inverse @ (overlaps * half) @ inverse
    written, erased = inverse @ (value * strength), inverse @ (key * (strength * since_start))
    within, from_state = query @ key.mT * between, query * since_start
    to_state = key.mT * between[..., -1:, :]

    outputs = []
    for n in range(len(query)):
        change = written[n] - erased[n] @ state
        outputs.append(from_state[n] @ state + within[n] @ change)
        state = state * since_start[n, :, :, -1:] + to_state[n] @ change
    return torch.cat(outputs, dim=2).transpose(1, 2), state


def delta_rule(rows: Tensor, recent: Tensor, states: Tensor, batch: Batch) -> Tensor:
    if "parts" not in batch.shared:
        batch.shared["parts"] = list(_parts(batch, len(rows), recent.shape[1]))
    output = rows.new_zeros(len(rows) + 1, states.shape[1], states.shape[3])  # the last takes waste
    for part in batch.shared["parts"]:
        state = states.index_select(0, part.slots).masked_fill_(part.is_new, 0)
        for index, (piece, places) in enumerate(part.pieces):
            own = piece.of(rows)
            if index == 0 and batch.most_drafts:
                own = torch.cat([part.pending.of(recent.flatten(0, 1)), own], dim=1)
            found, state = _advance(state, own, batch)
            output.index_copy_(0, places, found[:, -piece.places.shape[1] :].flatten(0, 1))
            if index == (len(part.pieces) - 1 if part.is_prefill else 0):
                states.index_copy_(0, part.slots, state)
    return output[:-1]
