"""Which rows each request has in a step, and which of them its state takes in."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from torch import Tensor


class Span(IntEnum):
    """The columns of `Batch.spans`, as csrc/kernels.h and ascend_body.py have them."""

    SLOT = 0
    START = 1  # its first row
    SIZE = 2  # 0 for padding, which has a slot that no request has
    SURE = 3  # of those rows, the first so many are no drafts
    SETTLED = 4  # tokens in the stored state. With none, that state is not read
    PENDING = 5  # accepted tokens after those, whose rows are in the ring


@dataclass
class Batch:
    spans: Tensor  # [requests, 6] of int32, on the device
    most_rows: list[int]  # of each request. Exact where it is more than `most_drafts` + 1
    most_drafts: int
    shared: dict[Any, Any] = field(default_factory=dict)  # what the layers need work out only once


def key_heads(rows: Tensor, states: Tensor) -> int:
    _, heads, key_size, value_size = states.shape
    return (rows.shape[1] - heads * (value_size + 2)) // (2 * key_size)
