"""Whole-batch building blocks of the stand-ins. None makes a shape that depends on the data."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def count_to(end: int, like: Tensor) -> Tensor:
    return torch.arange(end, device=like.device)


def locate(starts: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Each row's request and its place in that request, from [requests + 1] offsets.

    Rows past the end count as the last request's.
    """
    row = count_to(rows, starts)
    request = (row[:, None] >= starts[1:-1]).sum(dim=1)
    return request, row - starts[request]


def leading_count(flags: Tensor) -> Tensor:
    """How many flags are set before the first that is not, along the last dimension."""
    size = flags.shape[-1]
    return torch.where(flags, size, count_to(size, flags)).amin(dim=-1)


def read(table: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """`table[rows, columns]`, where the caller ignores what is out of range."""
    return table[rows, columns.clamp(0, table.shape[1] - 1)]


def add_where(target: Tensor, index: Tensor, amounts: Tensor | int, wanted: Tensor) -> None:
    """Adds integers at flat indices. The others may be out of range."""
    amounts = (wanted * amounts).to(target.dtype)
    target.view(-1).index_add_(0, (wanted * index).flatten(), amounts.flatten())


def put_where(target: Tensor, index: Tensor, values: Tensor, wanted: Tensor) -> None:
    """Writes integers at distinct flat indices. By adding, so unwanted writes cannot collide."""
    add_where(target, index, values - target.view(-1)[wanted * index], wanted)


def unpack_bits(words: Tensor, count: int) -> Tensor:
    """[..., words] of int32 as [..., count] of bool, lowest bit first."""
    masks = torch.ones(32, dtype=torch.int32, device=words.device) << count_to(32, words).int()
    return ((words[..., None] & masks) != 0).flatten(-2)[..., :count]


class Launchable:
    """Lets a function stand in for a bare kernel: `kernel[grid](...)` calls it with the grid."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        return lambda *args, **kwargs: self._function(grid, *args, **kwargs)
