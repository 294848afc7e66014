"""Applies a grammar's bitmasks to logits. Each mask has one bit a token, set if it is allowed."""

from functools import cache

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d

from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.ops import workspace
from vllm_ascend_spec.speculation.tensors import unpack_bits

NO_MASK = -1


def mask_rows_(logits: Tensor, masks: Tensor, mask_of_row: Tensor) -> None:
    """Sets the logits of forbidden tokens to -inf, in place.

    `logits` is [rows, vocabulary], and `masks` is [masks, words] of int32. `mask_of_row` is [rows],
    and holds each row's index in `masks`, or NO_MASK.
    """
    forbid_ = _forbid_by_table_ if runtime.current().optimizes_for_cpu else _forbid_
    for part in workspace.parts(*logits.shape):
        index = mask_of_row[part]
        words = masks.index_select(0, index.clamp(min=0))
        forbid_(logits[part], words.masked_fill_(index[:, None] == NO_MASK, -1))


def _forbid_(logits: Tensor, words: Tensor) -> None:
    logits.masked_fill_(~unpack_bits(words, logits.shape[1]), -torch.inf)


def _forbid_by_table_(logits: Tensor, words: Tensor) -> None:
    """Adds 0 or -inf to each logit, because a CPU's `masked_fill_` takes a branch for each.

    A forbidden logit that is NaN or +inf ends as NaN, which verification reads as -inf.
    """
    table = _addends(logits.dtype, logits.device)
    addends = table.index_select(0, words.view(torch.uint8).flatten().int())
    logits += addends.view(len(logits), -1)[:, : logits.shape[1]]


@cache
def _addends(dtype: torch.dtype, where: torch.device) -> Tensor:
    """Returns [256, 8]: what each value of a mask's byte adds to the logits of its tokens."""
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    return async_tensor_h2d(np.where(bits, 0, -np.inf).tolist(), where, dtype)
