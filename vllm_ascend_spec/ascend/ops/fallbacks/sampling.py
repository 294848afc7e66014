"""Torch fallbacks for sampling one token a row, which is verification with no draft tokens."""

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
from vllm_ascend_spec.ascend.ops.verify import Rows, Sampling, verify
from vllm_ascend_spec.speculation.tensors import count_to, take

DRAFT_STREAM = 1 << 30  # vLLM keeps a drafter's noise apart from the target's by this offset


def _draw(
    logits: Tensor, temperature: Tensor, seeds: Tensor, positions: Tensor, any_sampled: bool
) -> Tensor:
    """Samples [rows] tokens. Each row is verified as a request of its own, with no filters."""
    slots = count_to(len(logits), logits)
    first_rows = slots.int()
    zeros = torch.zeros_like(first_rows)
    rows = Rows(logits, zeros, positions, first_rows, first_rows + 1, slots, width=1)
    sampling = Sampling(
        temperature,
        top_k=zeros + logits.shape[1],
        top_p=torch.ones_like(temperature),
        min_p=torch.zeros_like(temperature),
        seeds=seeds,
        seeded=zeros.bool(),
        any_sampled=any_sampled,
        any_filtered=False,
    )
    return verify(rows, sampling).tokens[:, 0]


@fallback_for("sample.greedy_argmax.greedy_argmax")
def greedy_argmax(logits: Tensor) -> Tensor:
    zeros = logits.new_zeros(len(logits), dtype=torch.int64)
    return _draw(logits, zeros.float(), zeros, zeros, any_sampled=False)


@greedy_argmax.sample_inputs
def _(state: SampleState) -> tuple[Any, ...]:
    # The logits have ties and NaNs.
    return (state.logits.round().masked_fill(state.logits > 6, torch.nan).repeat(1, 64),)


@fallback_for("sample.gumbel.gumbel_sample")
def gumbel_sample(
    logits: Tensor,  # [rows, vocab]
    expanded_idx_mapping: Tensor,  # [rows]; -1 for a padded row
    temperature: Tensor,
    seed: Tensor,
    pos: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    logits_cache: Tensor | None = None,  # [slots, k, vocab]
    logits_cache_col: Tensor | None = None,  # a scalar or [rows]
    use_fp64: bool = False,
    logits_cache_source: Tensor | None = None,
    logits_cache_row_mapping: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    assert not use_fp64 and logits_cache_source is logits_cache_row_mapping is bias is None
    slots = expanded_idx_mapping.long()
    present = expanded_idx_mapping >= 0
    scale = temperature[slots] * present
    seeds = seed[slots]
    if logits_cache is not None and logits_cache_col is not None:
        seeds = seeds ^ (logits_cache_col.long() * 2**32)
        # Padded rows repeat the first row's write. If that row is padding too, nothing changes.
        source = count_to(len(slots), slots) * present
        cache = logits_cache.flatten(0, 1)
        places = (slots.clamp(min=0) * logits_cache.shape[1] + logits_cache_col)[source]
        cache.index_copy_(
            0, places, take(logits, source).where(present[source, None], cache[places])
        )
    if not apply_temperature:
        scale = (scale != 0).float()
    return _draw(logits, scale, seeds, pos + DRAFT_STREAM * is_drafting, any_sampled=True)


@gumbel_sample.sample_run
def _(state: SampleState, function: Any) -> Any:
    slots = torch.nn.functional.pad(state.slots, (0, 2), value=-1)
    cache = torch.zeros(SLOTS, K, VOCAB) if ints(2) else None
    temperature = per_slot(0.0, 0.7, 1.0)
    seeds = ints(2**62, SLOTS, dtype=torch.int64)
    positions = ints(99, len(slots)).long()
    # A block drafter gives each row its own column. Other drafters give one for all rows.
    columns = ints(K, len(slots)) if ints(2) else ints(K).long()
    tokens = function(
        torch.randn(len(slots), VOCAB),
        slots,
        temperature,
        seeds,
        positions,
        apply_temperature=bool(ints(2)),
        is_drafting=bool(ints(2)),
        logits_cache=cache,
        logits_cache_col=None if cache is None else columns,
    )
    return tokens, cache
