"""Returns a copy of the logits with -inf for the tokens that top-k, and then top-p, filter out.

torch_npu's page limits k to 1,024, but the vendor's code takes any k (hicann/ops-nn at e5c3fa93,
ProcessTopKTopPOpt in index/apply_top_k_top_p_with_sorted). CANN sorts each row inside this one
call.
"""

import torch
from torch import Tensor

from vllm_ascend_spec.ascend.ops.operators.operator import (
    Arguments,
    Contract,
    Operator,
    same_dtype,
    within,
)


def _top_k_top_p(logits: Tensor, top_p: Tensor, top_k: Tensor) -> Tensor:
    """Top-k keeps all ties with its last logit. Top-p may split a tie, and keeps the later ids."""
    ordered, tokens = logits.float().sort(dim=-1, stable=True)
    dropped = ordered < ordered.gather(1, (logits.shape[1] - top_k.long())[:, None])
    mass = ordered.masked_fill_(dropped, -torch.inf).softmax(dim=-1).cumsum_(dim=-1)
    dropped |= mass <= 1 - top_p.float()[:, None]
    dropped[:, -1] = False
    return logits.masked_fill(torch.empty_like(dropped).scatter_(1, tokens, dropped), -torch.inf)


def _sample_inputs(dtype: torch.dtype) -> Arguments:
    """Ignores `dtype`, because we always filter in float32.

    Each p is chosen so that no rounding error could move its cutoff.
    """
    return {
        "logits": torch.rand(6, 2048).argsort(dim=1) / 64,
        "top_p": torch.tensor([1, 0.9, 0.5, 0.99, 1, 0.9]),
        "top_k": torch.tensor([1, 50, 1024, 7, 1500, 2048]).int(),
    }


def _whole_vocabulary_inputs(dtype: torch.dtype) -> Arguments:
    """Builds rows in which too many tokens survive for the NPU's fast path.

    The four rows have top-p alone, top-k alone, neither, and tied logits.
    """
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
    sample_inputs={"": _sample_inputs, "a whole vocabulary": _whole_vocabulary_inputs},
    page="npu_top_k_top_p",
    contracts=[
        Contract(
            "p has the logits' type and k is int32",
            holds=lambda c: same_dtype(c.logits, c.top_p) and c.top_k.dtype == torch.int32,
            broken_by=lambda c: {"top_k": c.top_k.long()},
        ),
        Contract(
            "logits have 2 dimensions, with a p and a k for each row",
            holds=lambda c: (
                c.logits.dim() == 2 and c.top_p.shape == c.top_k.shape == c.logits.shape[:1]
            ),
            broken_by=lambda c: {"top_p": c.top_p[1:]},
        ),
        Contract(
            "p is in [0, 1]",
            holds=lambda c: within(c.top_p, 0, 1),
            broken_by=lambda c: {"top_p": c.top_p + 1},
            reads_values=True,
        ),
        Contract(
            "k is at least 1 and within the row",
            holds=lambda c: within(c.top_k, 1, c.logits.shape[1]),
            broken_by=lambda c: {"top_k": c.top_k + 1},
            reads_values=True,
        ),
    ],
)


def keep_top_(logits: Tensor, top_p: Tensor, top_k: Tensor) -> Tensor:
    """Filters the logits in place. Tied logits stay or go together, as in the fused kernels."""
    kept = top_k_top_p(logits.float(), top_p, top_k)
    # The dropped logits become +inf, so that a row's minimum is its smallest kept logit.
    kept.nan_to_num_(nan=torch.inf, posinf=torch.inf, neginf=torch.inf)
    return logits.masked_fill_(logits < kept.amin(dim=-1, keepdim=True), -torch.inf)
