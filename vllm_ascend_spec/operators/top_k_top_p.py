"""Top-k and top-p in plain operators."""

import torch
from torch import Tensor


def top_k_top_p_by_sorting(logits: Tensor, top_p: Tensor, top_k: Tensor) -> Tensor:
    """Top-k, then top-p over what is left. Equal logits stay or go together."""
    ordered = logits.float().sort(dim=-1, descending=True).values
    kth = ordered.gather(1, (top_k.long() - 1)[:, None])
    ordered = ordered.masked_fill(ordered < kth, -torch.inf)
    mass = ordered.softmax(dim=-1)
    enough = (mass.cumsum(dim=-1) - mass >= top_p[:, None]) & (top_p[:, None] < 1)
    last = ((~enough).sum(dim=-1, keepdim=True) - 1).clamp(min=0)
    return logits.masked_fill(logits < torch.maximum(ordered.gather(1, last), kth), -torch.inf)
