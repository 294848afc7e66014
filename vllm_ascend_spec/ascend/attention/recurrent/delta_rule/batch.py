"""Describes which rows each request has in a step, and which of them its stored state includes."""

from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d


class Span(IntEnum):
    """The columns of `Batch.spans`. csrc/kernels.h and the Triton kernels rely on this order."""

    SLOT = 0  # the request's index into the states and the ring buffers
    START = 1  # its first row
    SIZE = 2  # its number of rows; 0 for padding, whose slot belongs to no request
    SURE = 3  # how many leading rows cannot be draft tokens, and so enter the stored state
    SETTLED = 4  # how many tokens the stored state includes; if 0, that state is not read
    PENDING = 5  # how many accepted tokens follow those; their rows are in the ring buffer


@dataclass
class Batch:
    spans: Tensor  # [requests, 6], int32, on the device
    # The host's upper bound on each request's rows. It is exact where it exceeds `max_k` + 1.
    most_rows: list[int]
    max_k: int  # the most draft tokens that a request can have
    # The kernels cache their indices and masks here, so that only the first layer computes them.
    shared: dict[Any, Any] = field(default_factory=dict)

    @cached_property
    def prompts(self) -> dict[int, int]:
        """Each request that has too many rows for a decode, and its number of rows."""
        return {n: rows for n, rows in enumerate(self.most_rows) if rows > self.max_k + 1}

    @cached_property
    def with_prompts_cut(self) -> "Batch":
        """The same batch, in which each prompt ends after its first row."""
        if not self.prompts:
            return self
        spans = self.spans.clone()
        size, sure = spans[:, Span.SIZE], spans[:, Span.SURE]
        size.copy_(size.where(size <= self.max_k + 1, 1))
        sure.clamp_(max=1)
        most_rows = [1 if n in self.prompts else rows for n, rows in enumerate(self.most_rows)]
        return Batch(spans, most_rows, self.max_k)

    def pieces(self, length: int, skipped: int = 0) -> Tensor:
        """Cuts each request's rows, after the first `skipped`, into pieces of at most `length`.

        Returns [pieces, 2] of int32: a piece's request, and the offset of its first row. With
        `skipped`, only the prompts are cut.
        """
        key = "pieces", length, skipped
        if key in self.shared:
            return self.shared[key]
        if self.prompts:
            sizes = self.prompts.items() if skipped else enumerate(self.most_rows)
            pairs = [(n, first) for n, rows in sizes for first in range(skipped, rows, length)]
            table = async_tensor_h2d(pairs, self.spans.device, torch.int32)
        else:  # The table is built on the device, since a graph cannot capture an upload.
            requests = torch.arange(len(self.spans), dtype=torch.int32, device=self.spans.device)
            table = torch.stack([requests, torch.zeros_like(requests)], dim=1)
        return self.shared.setdefault(key, table)


def key_heads(rows: Tensor, states: Tensor) -> int:
    """Returns the number of key heads, which follows from the width of a row."""
    _, heads, key_size, value_size = states.shape
    return (rows.shape[1] - heads * (value_size + 2)) // (2 * key_size)
