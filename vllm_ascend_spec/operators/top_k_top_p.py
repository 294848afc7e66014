"""A copy of the logits with -inf for what top-k, and then top-p, filter out."""

from typing import Any

import torch
from torch import Tensor

from vllm_ascend_spec.operators.limits import LARGEST_TOP_K
from vllm_ascend_spec.operators.operator import Arguments, Contract, Operator, same_type, within


def _top_k_top_p(logits: Tensor, top_p: Tensor, top_k: Tensor) -> Tensor:
    """Equal logits stay or go together. This form takes any k."""
    ordered = logits.float().sort(dim=-1, descending=True).values
    kth = ordered.gather(1, (top_k.long() - 1)[:, None])
    ordered = ordered.masked_fill(ordered < kth, -torch.inf)
    mass = ordered.softmax(dim=-1)
    enough = (mass.cumsum(dim=-1) - mass >= top_p[:, None]) & (top_p[:, None] < 1)
    last = ((~enough).sum(dim=-1, keepdim=True) - 1).clamp(min=0)
    return logits.masked_fill(logits < torch.maximum(ordered.gather(1, last), kth), -torch.inf)


def _trial(dtype: Any) -> Arguments:
    """In float32, as verification calls it, and with no ties to choose between."""
    return {
        "logits": torch.randperm(4 * 2048).view(4, 2048) / 256,
        "top_p": torch.tensor([1, 0.9, 0.5, 0.99]),
        "top_k": torch.tensor([1, 50, LARGEST_TOP_K, 7]).int(),
    }


top_k_top_p = Operator(
    _top_k_top_p,
    on_npu=lambda logits, top_p, top_k: torch.ops.npu.npu_top_k_top_p(logits, top_p, top_k),
    trials={"": _trial},
    page="npu_top_k_top_p",
    contracts=[
        Contract(
            "p has the logits' type and k is int32",
            lambda c: same_type(c.logits, c.top_p) and c.top_k.dtype == torch.int32,
            lambda c: {"top_k": c.top_k.long()},
        ),
        Contract(
            "logits have 2 dimensions, with a p and a k for each row",
            lambda c: c.logits.dim() == 2 and c.top_p.shape == c.top_k.shape == c.logits.shape[:1],
            lambda c: {"top_p": c.top_p[1:]},
        ),
        Contract(
            "p is in [0, 1]",
            lambda c: within(c.top_p, 0, 1),
            lambda c: {"top_p": c.top_p + 1},
            reads_values=True,
        ),
        Contract(
            f"k is in [1, {LARGEST_TOP_K}] and within the row",
            lambda c: within(c.top_k, 1, min(LARGEST_TOP_K, c.logits.shape[1])),
            lambda c: {"top_k": c.top_k + 1},
            reads_values=True,
        ),
    ],
)
