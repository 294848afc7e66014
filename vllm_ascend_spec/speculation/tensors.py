"""Whole-batch building blocks of the stand-ins. None makes a shape that depends on the data."""

from functools import cache

import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d


def count_to(end: int, like: Tensor) -> Tensor:
    return torch.arange(end, device=like.device)


def spread(starts: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Each row's request and its place in that request, from [requests + 1] offsets.

    Rows past the end count as the last request's.
    """
    sizes = torch.nn.functional.pad(starts[:-1].int(), (0, 1), value=rows).diff()
    # Not searchsorted, which runs on Ascend's control CPU.
    request = count_to(len(sizes), starts).repeat_interleave(sizes, output_size=rows)
    return request, count_to(rows, starts) - starts[request]


def leading_count(flags: Tensor) -> Tensor:
    """How many flags are set before the first that is not, along the last dimension."""
    size = flags.shape[-1]
    return torch.where(flags, size, count_to(size, flags)).amin(dim=-1)


def read(table: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """`table[rows, columns]`, where the caller ignores what is out of range."""
    return table[torch.broadcast_tensors(rows, columns.clamp(0, table.shape[1] - 1))]


def with_padding(logits: Tensor) -> Tensor:
    """The contiguous whole. vLLM slices a vocabulary's padding off, and Ascend would copy every row
    of such a view to index one."""
    stride = logits.stride(0)
    return (
        logits if logits.is_contiguous() else logits.as_strided((len(logits), stride), (stride, 1))
    )


def take(logits: Tensor, rows: Tensor) -> Tensor:
    return with_padding(logits)[rows][..., : logits.shape[1]]


def shift_right(words: Tensor, bits: int) -> Tensor:
    """`>>`, which runs on Ascend's control CPU. Nothing is left for the division to round."""
    return (words & -(2**bits)).floor_divide_(2**bits)


def add_where(target: Tensor, index: Tensor, amounts: Tensor | int, wanted: Tensor) -> None:
    """Adds to int32 at flat indices. The others may be out of range."""
    target.view(-1).index_add_(0, (wanted * index).flatten(), (wanted * amounts).int().flatten())


def put_where(target: Tensor, index: Tensor, values: Tensor, wanted: Tensor) -> None:
    """Writes integers at distinct flat indices. By adding, so unwanted writes cannot collide, and
    in words of 32 bits, as the vector cores add."""
    words, new = (
        t.view(-1, 1).view(torch.int32) for t in (target, values.to(target.dtype).contiguous())
    )
    index = (wanted * index).flatten()
    words.index_add_(0, index, (new - words[index]) * wanted.reshape(-1, 1))


@cache
def bit_masks(where: torch.device) -> Tensor:
    """[32] of int32, lowest bit first."""
    return async_tensor_h2d([*(2**bit for bit in range(31)), -(2**31)], where, torch.int32)


def unpack_bits(words: Tensor, count: int) -> Tensor:
    """[..., words] of int32 as [..., count] of bool."""
    return ((words[..., None] & bit_masks(words.device)) != 0).flatten(-2)[..., :count]
