"""Keeps sampling unbiased where a draft token was copied, beside others that were drawn.

With probabilistic drafts, a platform's rejection sampler takes each draft token to be a draw from
the cached draft logits. A copied token is no such draw. It was certain, so its logits must be
one-hot.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache

from vllm_ascend_spec.speculation.tensors import count_to

# This is probability 0 at any temperature that vLLM takes, and fits float16. With -inf, a kernel
# that reduces the vocabulary block by block could subtract one infinity from another.
_NEVER = -30_000.0


@contextmanager
def one_hot_draft_logits(
    cache: DraftLogitsCache, tokens: Tensor, is_deterministic: Tensor
) -> Iterator[None]:
    """Makes the logits one-hot for the draft `tokens` where `is_deterministic` holds.

    Both are [slots, max_k]. The ones are taken out again when the block ends, because some block
    heads rewrite only their own candidates' logits.
    """
    if cache.row_mapping is not None:  # This rank holds only the requests that it verifies.
        slots = cache.inverse_row_mapping
        tokens, is_deterministic = tokens[slots], is_deterministic[slots] & (slots >= 0)[:, None]
    logits = cache.values  # [rows, max_k, vocabulary]
    rows, steps = count_to(len(logits), tokens)[:, None], count_to(logits.shape[1], tokens)
    places = torch.broadcast_tensors(rows, steps, tokens.clamp(0, logits.shape[2] - 1))
    logits.masked_fill_(is_deterministic[..., None], _NEVER)
    before = logits[places]
    logits[places] = before.where(~is_deterministic, 0.0)
    yield
    logits[places] = before
