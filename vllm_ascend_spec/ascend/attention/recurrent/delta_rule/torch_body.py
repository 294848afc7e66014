"""The gated delta rule in plain torch operators, which turn chunks of rows into matrix products.

The chunked form is that of Yang, Kautz and Hatamizadeh, "Gated Delta Networks" (2024), section 3.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_ascend_spec.ascend.attention.recurrent.delta_rule.batch import Batch, Span, key_heads
from vllm_ascend_spec.speculation.tensors import count_to

_CHUNK = 64  # rows
# These bound the memory, at about 0.2 GiB for 48 heads of 128.
_REQUESTS_AT_ONCE = 16
_ROWS_AT_ONCE = 512


class _Rows(NamedTuple):
    """A padded selection of rows from a table."""

    places: Tensor  # [requests, rows]; indices into the table
    is_absent: Tensor  # [requests, rows]; True for padding

    def of(self, table: Tensor) -> Tensor:
        """Gathers [requests, rows, width]. An absent row is zeros, which leave a state as it is."""
        found = table.index_select(0, self.places.flatten()).unflatten(0, self.places.shape)
        return found.masked_fill_(self.is_absent[..., None], 0)


class _Part(NamedTuple):
    """Adjacent decoding requests that are computed together."""

    slots: Tensor  # [requests]
    is_new: Tensor  # [requests, 1, 1, 1]; True where there is no stored state yet
    pending: _Rows  # the accepted rows in the ring buffers, which are replayed first
    # The first row and then any others, each with the indices of its rows in the output.
    pieces: list[tuple[_Rows, Tensor]]


def _parts(batch: Batch, tokens: int, ring: int) -> Iterator[_Part]:
    for first in range(0, len(batch.most_rows), _REQUESTS_AT_ONCE):
        requests = slice(first, first + _REQUESTS_AT_ONCE)
        span = batch.spans[requests].long()[:, :, None]
        slots = span[:, Span.SLOT]
        offsets = count_to(batch.max_k, span)
        in_rings = slots * ring + (span[:, Span.SETTLED] + offsets) % ring
        pieces = []
        # The first row is a piece of its own, since the state is stored after it.
        for start, stop in pairwise(sorted({0, 1, max(batch.most_rows[requests])})):
            steps = start + count_to(stop - start, span)
            places = span[:, Span.START] + steps
            is_absent = steps >= span[:, Span.SIZE]
            rows = _Rows(places.clamp(max=tokens - 1), is_absent)
            pieces.append((rows, torch.where(is_absent, tokens, places).flatten()))
        is_new = span[:, Span.SETTLED, :, None, None] == 0
        pending = _Rows(in_rings, offsets >= span[:, Span.PENDING])
        yield _Part(slots[:, 0].contiguous(), is_new, pending, pieces)


class _Prompt(NamedTuple):
    slot: Tensor  # [1]
    # Consecutive pieces of the rows after the first, each with the indices of its real rows.
    pieces: list[tuple[_Rows, Tensor]]


def _prompts(batch: Batch, tokens: int) -> Iterator[_Prompt]:
    for request, size in batch.prompts.items():
        span = batch.spans[request : request + 1].long()[:, :, None]
        pieces = []
        for start, stop in pairwise([*range(1, size, _ROWS_AT_ONCE), size]):
            count = stop - start
            # A piece that is longer than a chunk is padded to whole chunks.
            steps = start + count_to(count + (-count % _CHUNK if count > _CHUNK else 0), span)
            places = (span[:, Span.START] + steps).clamp(max=tokens - 1)
            pieces.append((_Rows(places, steps >= span[:, Span.SIZE]), places[0, :count]))
        yield _Prompt(span[0, Span.SLOT], pieces)


class Masks(NamedTuple):
    """Float masks of [chunk, chunk], which relate the rows of a chunk to each other."""

    identity: Tensor
    up_to: Tensor  # the lower triangle with the diagonal
    before: Tensor  # the lower triangle without the diagonal
    halves: list[Tensor]  # the blocks that join pairs of diagonal blocks of 1, 2, 4, ... rows


def chunk_masks(size: int, like: Tensor) -> Masks:
    row, column = count_to(size, like)[:, None], count_to(size, like)
    blocks = [(row // 2**n == column // 2**n).float() for n in range((size - 1).bit_length() + 1)]
    before = (column < row).float()
    halves = [(both - one) * before for one, both in pairwise(blocks)]
    return Masks(blocks[0], blocks[0] + before, before, halves)


def _advance(state: Tensor, rows: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """Runs `rows` [requests, rows, width] through `state` [requests, heads, key size, value size].

    Returns the outputs, [requests, rows, heads, value size], and the new state.
    """
    _, heads, key_size, value_size = state.shape
    chunk = min(rows.shape[1], _CHUNK)
    if chunk not in batch.shared:
        batch.shared[chunk] = chunk_masks(chunk, rows)
    masks = batch.shared[chunk]
    groups = key_heads(rows[0], state)
    sizes = [groups * key_size] * 2 + [heads * value_size, heads, heads]

    def by_head(x: Tensor, count: int) -> Tensor:
        """Returns [chunks, requests, heads, chunk, size] for `x` of `count` heads."""
        x = x.unflatten(2, (count, 1, -1)).expand(-1, -1, -1, heads // count, -1).flatten(2, 3)
        return x.unflatten(1, (-1, chunk)).permute(1, 0, 3, 2, 4).contiguous()

    counts = (groups, groups, heads, heads, heads)
    query, key, value, decay, strength = map(by_head, rows.split(sizes, dim=2), counts)
    # The decay between two rows is summed directly. Taking the difference of two long cumulative
    # sums would lose the digits of a short one.
    decay_between = (decay * masks.before).cumsum(dim=-2).exp() * masks.up_to
    decay_since_start = decay.cumsum(dim=-2).exp()

    # This inverts (I + overlaps) by doubling the size of its inverted diagonal blocks. A power
    # series would overflow.
    overlaps = (key * strength) @ key.mT * decay_between
    inverse = (
        masks.identity - overlaps * masks.halves[0] if masks.halves else torch.ones_like(overlaps)
    )
    for half in masks.halves[1:]:
        inverse = inverse - inverse @ (overlaps * half) @ inverse
    written = inverse @ (value * strength)
    erased = inverse @ (key * (strength * decay_since_start))
    within_chunk = query @ key.mT * decay_between
    from_state = query * decay_since_start
    to_state = key.mT * decay_between[..., -1:, :]

    outputs = []
    for n in range(len(query)):
        change = written[n] - erased[n] @ state
        outputs.append(from_state[n] @ state + within_chunk[n] @ change)
        state = state * decay_since_start[n, :, :, -1:] + to_state[n] @ change
    return torch.cat(outputs, dim=2).transpose(1, 2), state


def advance_decodes(rows: Tensor, recent: Tensor, states: Tensor, batch: Batch) -> Tensor:
    """Runs the delta rule for a batch that has no prompt."""
    if "parts" not in batch.shared:
        batch.shared["parts"] = list(_parts(batch, len(rows), recent.shape[1]))
    # The outputs of absent rows go to an extra row, which is dropped at the end.
    output = rows.new_zeros(len(rows) + 1, states.shape[1], states.shape[3])
    for part in batch.shared["parts"]:
        state = states.index_select(0, part.slots).masked_fill_(part.is_new, 0)
        for index, (piece, places) in enumerate(part.pieces):
            piece_rows = piece.of(rows)
            if index == 0 and batch.max_k:
                piece_rows = torch.cat([part.pending.of(recent.flatten(0, 1)), piece_rows], dim=1)
            piece_output, state = _advance(state, piece_rows, batch)
            output.index_copy_(0, places, piece_output[:, -piece.places.shape[1] :].flatten(0, 1))
            if index == 0:
                states.index_copy_(0, part.slots, state)
    return output[:-1]


def finish_prompts(rows: Tensor, states: Tensor, batch: Batch, output: Tensor) -> None:
    """Takes each prompt's stored state through its rows after the first, and fills in `output`."""
    if "prompts" not in batch.shared:
        batch.shared["prompts"] = list(_prompts(batch, len(rows)))
    for prompt in batch.shared["prompts"]:
        state = states.index_select(0, prompt.slot)
        for piece, places in prompt.pieces:
            piece_output, state = _advance(state, piece.of(rows), batch)
            output.index_copy_(0, places, piece_output[0, : len(places)])
        states.index_copy_(0, prompt.slot, state)


def delta_rule(rows: Tensor, recent: Tensor, states: Tensor, batch: Batch) -> Tensor:
    output = advance_decodes(rows, recent, states, batch.with_prompts_cut)
    finish_prompts(rows, states, batch, output)
    return output
