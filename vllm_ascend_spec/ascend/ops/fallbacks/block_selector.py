"""Torch fallbacks for the kernels with which DFlash2 chooses a path through its candidates.

Each position of a block has `top_k` candidate tokens, and the selector has scored each of them
after each candidate of the position before.
"""

from typing import Any

import torch
from torch import Tensor

from vllm_ascend_spec.ascend.ops.fallbacks.fallback import fallback_for
from vllm_ascend_spec.ascend.ops.fallbacks.sample_state import (
    SLOTS,
    VOCAB,
    K,
    SampleState,
    ints,
    per_slot,
)
from vllm_ascend_spec.ascend.ops.fallbacks.sampling import DRAFT_STREAM
from vllm_ascend_spec.ascend.ops.verify.noise import gumbel_noise_at
from vllm_ascend_spec.speculation.tensors import count_to


@fallback_for("spec_decode.dflash2.speculator._selector_walk_kernel")
def walk_candidates(
    grid: tuple[int],
    scores: Tensor,  # [requests, steps, top_k before, top_k]
    candidates: Tensor,  # [requests, steps, top_k]
    sample_pos: Tensor,  # [max requests * steps]: the position of each draft token
    sample_slots: Tensor,  # [max requests * steps]; -1 for padding
    temperature: Tensor,  # [slots]
    seeds: Tensor,  # [slots]
    tokens: Tensor,  # [max requests, steps]; written
    realized_scores: Tensor,  # [max requests, steps, top_k]; written with the scores on the path
    num_steps: int,
    top_k: int,
    SAMPLE_PROBABILISTIC: bool,
    USE_FP64: bool,
    **launch_options: int,
) -> None:
    """Chooses each position's candidate by its score after the one that was chosen before it.

    The choice after every possible predecessor is made at once, so following the path takes only
    one launch a position.
    """
    assert not USE_FP64
    (requests,) = grid
    slots = sample_slots[: requests * num_steps : num_steps]
    # Verification also takes a NaN for a token that cannot be drawn.
    ranked = scores.nan_to_num(nan=-torch.inf, posinf=torch.inf, neginf=-torch.inf)
    if SAMPLE_PROBABILISTIC:
        scale = temperature[slots].view(-1, 1, 1, 1)
        step_seeds = seeds[slots, None] ^ (count_to(num_steps, slots) * 2**32)
        # A draw is keyed by the position before its token.
        positions = sample_pos[: requests * num_steps].view(requests, -1) + (DRAFT_STREAM - 1)
        noise = gumbel_noise_at(step_seeds, positions, candidates)
        ranked = ranked.where(scale == 0, ranked / scale + noise[:, :, None])
    choices = ranked.argmax(dim=-1)  # [requests, steps, top_k before]

    # Every predecessor of the first position is the anchor, so the path may start from any.
    path = [slots.new_zeros(requests, 1)]
    for choice in choices.unbind(1):
        path.append(choice.gather(1, path[-1]))
    indices = torch.cat(path, dim=1).view(requests, -1, 1)
    before, chosen = indices[:, :-1], indices[:, 1:]

    is_real = (slots >= 0)[:, None]
    tokens, realized_scores = tokens[:requests], realized_scores[:requests]
    torch.where(is_real, candidates.gather(2, chosen)[..., 0], tokens, out=tokens)
    on_path = scores.gather(2, before[..., None].expand(-1, -1, 1, top_k))[:, :, 0]
    torch.where(is_real[..., None], on_path, realized_scores, out=realized_scores)


def _sample_candidates(requests: int, top_k: int) -> Tensor:
    return torch.rand(requests, K, VOCAB).topk(top_k).indices


def _sample_slots(state: SampleState) -> Tensor:
    """Returns [SLOTS * K]. Any request may be padding, and in a dummy run all are."""
    slots = torch.nn.functional.pad(state.slots, (0, SLOTS - state.requests), value=-1)
    return slots.where((ints(4, SLOTS) > 0) & (ints(5) > 0), -1).repeat_interleave(K)


@walk_candidates.sample_run
def _(state: SampleState, kernel: Any) -> Any:
    top_k = int(ints(9, low=1))
    tokens, realized_scores = ints(VOCAB, SLOTS, K).long(), torch.randn(SLOTS, K, top_k)
    for is_probabilistic in (False, True):
        kernel[(state.requests,)](
            torch.randn(state.requests, K, top_k, top_k),
            _sample_candidates(state.requests, top_k),
            ints(99, SLOTS * K, low=1).long(),
            _sample_slots(state),
            per_slot(0.0, 0.3, 1.0),
            ints(2**62, SLOTS, dtype=torch.int64),
            tokens,
            realized_scores,
            num_steps=K,
            top_k=top_k,
            BLOCK_K=8,
            SAMPLE_PROBABILISTIC=is_probabilistic,
            USE_FP64=False,
        )
        if not is_probabilistic:
            greedy = tokens.clone(), realized_scores.clone()
    return greedy, tokens, realized_scores


@fallback_for("spec_decode.dflash2.speculator._cache_draft_logits_kernel")
def cache_candidate_logits(
    grid: tuple[int],
    draft_logits: Tensor,  # [slots, max_k, vocab]; -inf but for the cached candidates
    cached_candidates: Tensor,  # [slots, steps, top_k]
    candidates: Tensor,  # [requests, steps, top_k]
    scores: Tensor,  # [max requests, steps, top_k]
    sample_slots: Tensor,  # [max requests * steps]; -1 for padding
    row_mapping: None,
    slot_stride: int,
    step_stride: int,
    num_steps: int,
    top_k: int,
    **launch_options: int,
) -> None:
    """Replaces the last step's candidates in the draft logits by this step's."""
    assert row_mapping is None, "batch-sharded sampling is refused"
    (rows,) = grid
    is_real = sample_slots[:rows] >= 0
    # Padded rows repeat a real row's writes. If there is none, they write back what they read.
    source = count_to(rows, is_real).where(is_real, is_real.float().argmax())
    is_real = is_real[source, None]
    slots, steps = sample_slots[source].clamp(min=0), source % num_steps
    starts = (slots * slot_stride + steps * step_stride)[:, None]
    logits = draft_logits.view(-1)

    def write(tokens: Tensor, values: Tensor | float) -> None:
        places = starts + tokens
        logits.index_copy_(0, places.view(-1), logits[places].where(~is_real, values).view(-1))

    cache, cache_rows = cached_candidates.view(-1, top_k), slots * num_steps + steps
    old = cache[cache_rows]
    new = candidates.view(-1, top_k)[source].where(is_real, old)
    write(old, -torch.inf)
    write(new, scores.view(-1, top_k)[source])
    cache.index_copy_(0, cache_rows, new)


@cache_candidate_logits.sample_run
def _(state: SampleState, kernel: Any) -> Any:
    top_k = int(ints(9, low=1))
    # Beside a lookup, the draft logits have more steps than the head drafts.
    draft_logits = torch.randn(SLOTS, K + int(ints(2)), VOCAB)
    cached_candidates = _sample_candidates(SLOTS, top_k)
    kernel[(state.requests * K,)](
        draft_logits,
        cached_candidates,
        _sample_candidates(state.requests, top_k),
        torch.randn(SLOTS, K, top_k),
        _sample_slots(state),
        None,
        *draft_logits.stride()[:2],
        num_steps=K,
        top_k=top_k,
        BLOCK_K=8,
    )
    return draft_logits, cached_candidates
