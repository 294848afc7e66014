"""A copy of the logits with -inf for what top-k, and then top-p, filter out.

The page stops k at 1,024, but the code takes any (hicann/ops-nn at e5c3fa93, ProcessTopKTopPOpt in
index/apply_top_k_top_p_with_sorted). CANN sorts each row inside this one call.
"""

from typing import Any

import torch
from torch import Tensor

from vllm_ascend_spec.ascend.ops.operators.operator import (
    Arguments,
    Contract,
    Operator,
    same_type,
    within,
)


def _top_k_top_p(logits: Tensor, top_p: Tensor, top_k: Tensor) -> Tensor:
    """Top-k keeps all equals of its last logit. Top-p may part equals, and keeps the later ones."""
    ordered, tokens = logits.float().sort(dim=-1, stable=True)
    dropped = ordered < ordered.gather(1, (logits.shape[1] - top_k.long())[:, None])
    mass = ordered.masked_fill_(dropped, -torch.inf).softmax(dim=-1).cumsum_(dim=-1)
    dropped |= mass <= 1 - top_p.float()[:, None]
    dropped[:, -1] = False
    return logits.masked_fill(torch.empty_like(dropped).scatter_(1, tokens, dropped), -torch.inf)


def _sample_inputs(dtype: Any) -> Arguments:
    """In float32, as we call it. Each p lies far from a rounding that could move its cutoff."""
    return {
        "logits": torch.rand(6, 2048).argsort(dim=1) / 64,
        "top_p": torch.tensor([1, 0.9, 0.5, 0.99, 1, 0.9]),
        "top_k": torch.tensor([1, 50, 1024, 7, 1500, 2048]).int(),
    }


def _trial_of_a_vocabulary(dtype: Any) -> Arguments:
    """Too many are left for the chip's short path. With p alone, k alone, neither, and equals."""
    vocab = 32_000
    logits = torch.rand(4, vocab).argsort(dim=1) / 512
    logits[0] = 4 * logits[0] - 200
    logits[3] = (logits[3] * 64).floor()
    return {
        "logits": logits,
        "top_p": torch.tensor([0.9, 1, 1, 0.5]),
        "top_k": torch.tensor([vocab, 20_000, vocab, vocab]).int(),
    }


top_k_top_p = Operator(
    _top_k_top_p,
    on_npu=lambda logits, top_p, top_k: torch.ops.npu.npu_top_k_top_p(logits, top_p, top_k),
    sample_inputs={"": _sample_inputs, "a whole vocabulary": _trial_of_a_vocabulary},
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
            "k is at least 1 and within the row",
            lambda c: within(c.top_k, 1, c.logits.shape[1]),
            lambda c: {"top_k": c.top_k + 1},
            reads_values=True,
        ),
    ],
)


def keep_top_(logits: Tensor, top_p: Tensor, top_k: Tensor) -> Tensor:
    """Filters in place. Equal logits stay or go together, as in the fused kernels."""
    kept = top_k_top_p(logits.float(), top_p, top_k)
    kept.nan_to_num_(nan=torch.inf, posinf=torch.inf, neginf=torch.inf)
    return logits.masked_fill_(logits < kept.amin(dim=-1, keepdim=True), -torch.inf)
