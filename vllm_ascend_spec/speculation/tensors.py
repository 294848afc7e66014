"""Whole-batch tensor helpers that suit Ascend's operators.

No result has a shape that depends on the data, so none waits for the device.
"""

from functools import cache

import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d


def count_to(end: int, like: Tensor) -> Tensor:
    """Returns `torch.arange(end)` on the device of `like`."""
    return torch.arange(end, device=like.device)


def spread(starts: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Returns each row's request and its offset within that request, both of shape [rows].

    `starts` is [requests + 1], like `query_start_loc`. Rows past its end count as the last
    request's.
    """
    if len(starts) == 2:  # One request is the case in which each launch counts the most.
        offsets = count_to(rows, starts) - starts[:1]
        return torch.zeros_like(offsets), offsets
    sizes = torch.nn.functional.pad(starts[:-1].int(), (0, 1), value=rows).diff()
    # searchsorted would run on the AICPU.
    request = count_to(len(sizes), starts).repeat_interleave(sizes, output_size=rows)
    return request, count_to(rows, starts) - starts[request]


def leading_count(flags: Tensor) -> Tensor:
    """Counts the flags that are set before the first unset one, along the last dimension."""
    size = flags.shape[-1]
    return torch.where(flags, size, count_to(size, flags)).amin(dim=-1)


def read(table: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Returns `table[rows, columns]`. Columns out of range are clamped, for the caller to mask."""
    return table[torch.broadcast_tensors(rows, columns.clamp(0, table.shape[1] - 1))]


def with_padding(logits: Tensor) -> Tensor:
    """Returns the contiguous tensor of which `logits` is a slice.

    vLLM slices the vocabulary's padding off, and Ascend would copy every row of such a view in
    order to index one.
    """
    stride = logits.stride(0)
    return (
        logits if logits.is_contiguous() else logits.as_strided((len(logits), stride), (stride, 1))
    )


def take(logits: Tensor, rows: Tensor) -> Tensor:
    """Returns `logits[rows]` without copying the other rows."""
    return with_padding(logits)[rows][..., : logits.shape[1]]


def shift_right(words: Tensor, bits: int) -> Tensor:
    """Returns `words >> bits` without the shift operator, which runs on the AICPU.

    The low bits are cleared first, so the division is exact.
    """
    return (words & -(2**bits)).floor_divide_(2**bits)


def add_where(target: Tensor, index: Tensor, amounts: Tensor | int, wanted: Tensor) -> None:
    """Adds `amounts` to the int32 `target` at the flat indices that `wanted` selects.

    The other indices may be out of range.
    """
    target.view(-1).index_add_(0, (wanted * index).flatten(), (wanted * amounts).int().flatten())


def put_where(target: Tensor, index: Tensor, values: Tensor, wanted: Tensor) -> None:
    """Writes integers to `target` at the flat indices that `wanted` selects, which must differ.

    It adds the difference from the old value, so an unwanted write adds zero and cannot collide
    with a wanted one. It works in 32-bit words, because those are what the vector cores add.
    """
    values = values.to(target.dtype).contiguous()
    words = target.view(-1, 1).view(torch.int32)
    new_words = values.view(-1, 1).view(torch.int32)
    index = (wanted * index).flatten()
    words.index_add_(0, index, (new_words - words[index]) * wanted.reshape(-1, 1))


@cache
def bit_masks(where: torch.device) -> Tensor:
    """Returns the 32 single-bit masks as int32, lowest bit first."""
    return async_tensor_h2d([*(2**bit for bit in range(31)), -(2**31)], where, torch.int32)


def unpack_bits(words: Tensor, count: int) -> Tensor:
    """Unpacks [..., words] of int32 into [..., count] of bool."""
    return ((words[..., None] & bit_masks(words.device)) != 0).flatten(-2)[..., :count]
