"""What a recurrent layer remembers of each request. It has a slot for each, beside the paged cache.

As in a KV cache, a step's positions say which of the last step's drafts were kept. So nothing is
told of a rejection, a preemption or a slot's new owner.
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
    """Device tensors are made on first use, inside the forward pass: a graph then captures their
    making, and the layers share them."""

    sizes: StateSizes
    settled: Tensor  # [slots]; the tokens in each one's states. Slot 0 is for padding
    slots: Tensor  # [requests]; vLLM's, and so one less
    starts: Tensor  # [requests + 1]
    ends: Tensor  # [requests]; the position after each one's last row
    kv_slots: Tensor  # [tokens]; -1 for a row of padding
    most_rows: list[int]

    @cached_property
    def batch(self) -> Batch:
        starts, rows, drafts = self.starts[:-1], self.starts.diff(), self.sizes.most_drafts
        is_real = (self.kv_slots[starts.clamp(max=len(self.kv_slots) - 1)] >= 0) & (rows > 0)
        slots, rows = (self.slots + 1) * is_real, rows * is_real
        position = (self.ends - rows) * is_real
        settled = self.settled[slots] * (position > 0)
        # A short chunk of a prompt passes for drafts that will all be accepted.
        sure = rows.where(rows > drafts + 1, rows.clamp(max=1))
        self.settled.index_copy_(0, slots, position + sure)
        columns = (slots.int(), starts, rows, sure, settled, position - settled)
        return Batch(torch.stack(columns, dim=1), self.most_rows, drafts)

    @cached_property
    def _columns(self) -> tuple[Tensor, Tensor, Tensor]:
        """[requests] each: where its ring starts, its rows, and its first row's position."""
        span = self.batch.spans.long().T
        position = span[Span.SETTLED] + span[Span.PENDING]
        return span[Span.SLOT] * self.sizes.ring, span[Span.SIZE].contiguous(), position

    @cached_property
    def history(self) -> tuple[Tensor, Tensor]:
        """[requests * (taps - 1)]: the rows before each request's, and whether none is there."""
        rings, _, position = self._columns
        back, ring = self.sizes.taps - 1, self.sizes.ring
        positions = position[:, None] - back + count_to(back, position)
        places = rings[:, None] + positions.clamp(min=0) % ring
        return places.flatten(), (positions < 0).view(-1, 1)

    @cached_property
    def _rows(self) -> tuple[Tensor, Tensor]:
        return spread(self.starts, len(self.kv_slots))

    @cached_property
    def windows(self) -> Tensor:
        """[taps - 1, tokens]: the rows before each, among the step's and then the history's."""
        (request, step), tokens, most = self._rows, len(self.kv_slots), self.sizes.taps - 1
        back = most - count_to(most, step)[:, None]
        in_history = tokens + (request + 1) * most + step - back
        return in_history.where(step < back, count_to(tokens, step) - back)

    @cached_property
    def places(self) -> Tensor:
        """[tokens]: where each row is kept. Those that a ring has no room for go to padding's."""
        (request, step), ring = self._rows, self.sizes.ring
        rings, rows, position = (column[request] for column in self._columns)
        return (rings + (position + step) % ring) * ((step < rows) & (step >= rows - ring))


class LayerMemory:
    """Nothing is read before its owner has written it, so nothing is ever cleared."""

    def __init__(self, sizes: StateSizes, slots: int, dtype: torch.dtype) -> None:
        shapes = [(slots, *shape) for shape in sizes.shapes]
        self.states, self.recent = (torch.empty(each, dtype=torch.float32) for each in shapes[:2])
        self.inputs = torch.empty(shapes[2], dtype=dtype)  # of the convolution

    def copy_slot(self, slot: int, source: "LayerMemory", its_slot: int) -> None:
        """The rings too: the state may stand some rows short of the last chunk's end."""
        self.states[slot].copy_(source.states[its_slot])
        self.recent[slot].copy_(source.recent[its_slot])
        self.inputs[slot].copy_(source.inputs[its_slot])

    def convolve(self, x: Tensor, taps: Tensor, step: RecurrentStep) -> Tensor:
        """`x` is [tokens, channels]. `taps` is [taps, channels] in float32, as is the result.

        In plain operators, since torch_npu's causal convolutions are for the Ascend 950 alone.
        """
        ring, (places, is_absent) = self.inputs.flatten(0, 1), step.history
        known = torch.cat([x, ring.index_select(0, places).masked_fill_(is_absent, 0)])
        x = known[: len(x)]
        total = x * taps[-1]
        for earlier, tap in zip(step.windows, taps[:-1], strict=True):
            total += known.index_select(0, earlier) * tap
        ring.index_copy_(0, step.places, x)
        return total

    def advance(self, rows: Tensor, step: RecurrentStep) -> Tensor:
        output = delta_rule(rows, self.recent, self.states, step.batch)
        if step.sizes.most_drafts:
            self.recent.flatten(0, 1).index_copy_(0, step.places, rows)
        return output
