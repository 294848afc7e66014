"""Describes which rows each request has in a step, and which of them its stored state includes."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from torch import Tensor


class Span(IntEnum):
    """The columns of `Batch.spans`. csrc/kernels.h and ascend_body.py rely on this order."""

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
    # torch_body.py caches its indices and masks here, so that only the first layer computes them.
    shared: dict[Any, Any] = field(default_factory=dict)


def key_heads(rows: Tensor, states: Tensor) -> int:
    """Returns the number of key heads, which follows from the width of a row."""
    _, heads, key_size, value_size = states.shape
    return (rows.shape[1] - heads * (value_size + 2)) // (2 * key_size)
