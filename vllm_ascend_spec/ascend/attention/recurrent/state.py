"""The state that a recurrent layer keeps for each request, in a slot beside the paged KV cache.

The stored state never includes a draft token. Two ring buffers hold the request's latest rows, each
at its position modulo the ring's length. As with a KV cache, a step's positions then say which of
the last step's draft tokens were accepted. So this code is never told of a rejection, a preemption
or a slot's new owner.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from vllm_ascend_spec.ascend.attention.recurrent.delta_rule import Batch, Span, delta_rule
from vllm_ascend_spec.ascend.attention.recurrent.sizes import StateSizes
from vllm_ascend_spec.speculation.tensors import count_to, spread


@dataclass
class RecurrentStep:
    """The metadata of one step for all recurrent layers.

    Derived device tensors are computed on first use, inside the forward pass. A graph then captures
    that computation, and all layers share the result.
    """

    sizes: StateSizes
    settled: Tensor  # [slots]; the tokens that each slot's stored states include. Slot 0 is padding
    request_indices: Tensor  # [requests]; vLLM's index of each request, which is its slot minus 1
    starts: Tensor  # [requests + 1]; each request's first row in the step
    ends: Tensor  # [requests]; the position after each request's last row
    kv_slots: Tensor  # [tokens]; vLLM's slot mapping, which is -1 for a row of padding
    most_rows: list[int]  # the host's upper bound on each request's rows

    @cached_property
    def batch(self) -> Batch:
        """The delta rule's description of the step. Computing it also advances `settled`."""
        starts = self.starts[:-1]
        rows = self.starts.diff()
        max_k = self.sizes.max_k
        is_real = (self.kv_slots[starts.clamp(max=len(self.kv_slots) - 1)] >= 0) & (rows > 0)
        slots = (self.request_indices + 1) * is_real
        rows = rows * is_real
        position = (self.ends - rows) * is_real
        settled = self.settled[slots] * (position > 0)
        # The state takes in all of a long prompt chunk, and only the first row of a decode. A short
        # chunk is treated as a decode whose draft tokens will all be accepted.
        certain = rows.where(rows > max_k + 1, rows.clamp(max=1))
        self.settled.index_copy_(0, slots, position + certain)
        columns = (slots.int(), starts, rows, certain, settled, position - settled)  # as in `Span`
        return Batch(torch.stack(columns, dim=1), self.most_rows, max_k)

    @cached_property
    def _columns(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each [requests]: the start of the request's ring, its rows, and its first position."""
        span = self.batch.spans.long().T
        position = span[Span.SETTLED] + span[Span.PENDING]
        return span[Span.SLOT] * self.sizes.ring, span[Span.SIZE].contiguous(), position

    @cached_property
    def history(self) -> tuple[Tensor, Tensor]:
        """Locates the `taps - 1` rows that precede each request's first row.

        It has their indices in the flattened rings, [requests * (taps - 1)], and a column of flags
        for those that would lie before position 0.
        """
        ring_starts, _, position = self._columns
        back = self.sizes.taps - 1
        ring = self.sizes.ring
        positions = position[:, None] - back + count_to(back, position)
        ring_indices = ring_starts[:, None] + positions.clamp(min=0) % ring
        return ring_indices.flatten(), (positions < 0).view(-1, 1)

    @cached_property
    def _rows(self) -> tuple[Tensor, Tensor]:
        """Each [tokens]: the row's request, and its offset in that request's rows."""
        return spread(self.starts, len(self.kv_slots))

    @cached_property
    def windows(self) -> Tensor:
        """[taps - 1, tokens]: the indices of the rows that precede each row, oldest first.

        They index the step's rows followed by the rows of `history`.
        """
        request, offset = self._rows
        tokens = len(self.kv_slots)
        history_len = self.sizes.taps - 1
        back = history_len - count_to(history_len, offset)[:, None]
        in_history = tokens + (request + 1) * history_len + offset - back
        return in_history.where(offset < back, count_to(tokens, offset) - back)

    @cached_property
    def ring_indices(self) -> Tensor:
        """[tokens]: the index at which each row is stored in the flattened rings.

        Rows of padding, and rows that their ring has no room for, go to the padding slot.
        """
        request, offset = self._rows
        ring = self.sizes.ring
        ring_starts, rows, position = (column[request] for column in self._columns)
        return (ring_starts + (position + offset) % ring) * (
            (offset < rows) & (offset >= rows - ring)
        )


class LayerState:
    """One layer's states and rings, for every slot.

    Nothing is read before its owner has written it, so nothing is ever cleared.
    """

    def __init__(self, sizes: StateSizes, slots: int, dtype: torch.dtype) -> None:
        state_shape, recent_shape, inputs_shape = sizes.shapes
        # [slots, value heads, key size, value size]
        self.states = torch.empty((slots, *state_shape), dtype=torch.float32)
        # [slots, ring, width]; the latest rows of the delta rule
        self.recent = torch.empty((slots, *recent_shape), dtype=torch.float32)
        # [slots, ring, channels]; the latest inputs of the convolution
        self.inputs = torch.empty((slots, *inputs_shape), dtype=dtype)

    def copy_slot(self, slot: int, source: "LayerState", source_slot: int) -> None:
        """Copies a state with its rings, since it may be some rows behind the last chunk's end."""
        self.states[slot].copy_(source.states[source_slot])
        self.recent[slot].copy_(source.recent[source_slot])
        self.inputs[slot].copy_(source.inputs[source_slot])

    def convolve(self, x: Tensor, taps: Tensor, step: RecurrentStep) -> Tensor:
        """Returns the causal convolution of `x`, and stores the latest rows of `x` in the ring.

        `x` is [tokens, channels]. `taps` is [taps, channels] in float32, and the result is
        [tokens, channels] in float32. It uses torch's own operators, because torch_npu's causal
        convolutions run only on the Ascend 950.
        """
        ring = self.inputs.flatten(0, 1)
        ring_indices, is_absent = step.history
        known = torch.cat([x, ring.index_select(0, ring_indices).masked_fill_(is_absent, 0)])
        x = known[: len(x)]
        total = x * taps[-1]
        for earlier, tap in zip(step.windows, taps[:-1], strict=True):
            total += known.index_select(0, earlier) * tap
        ring.index_copy_(0, step.ring_indices, x)
        return total

    def advance(self, rows: Tensor, step: RecurrentStep) -> Tensor:
        """Runs the delta rule on `rows`, [tokens, width], and stores them for the next step.

        Returns [tokens, value heads, value size].
        """
        output = delta_rule(rows, self.recent, self.states, step.batch)
        if step.sizes.max_k:
            self.recent.flatten(0, 1).index_copy_(0, step.ring_indices, rows)
        return output
