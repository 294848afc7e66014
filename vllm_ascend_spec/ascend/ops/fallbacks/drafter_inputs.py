"""Stand-ins for the kernels that feed a draft model and an EAGLE head."""

from typing import Any

import torch
from torch import Tensor

from vllm_ascend_spec.ascend.ops.fallbacks.fallback import fallback_for
from vllm_ascend_spec.ascend.ops.fallbacks.sample_state import (
    SLOTS,
    TOKENS,
    VOCAB,
    K,
    SampleState,
    ints,
)
from vllm_ascend_spec.speculation.tensors import count_to, spread

_DRAFT_MODEL = "spec_decode.standalone_ar.speculator."
_EAGLE = "spec_decode.target_dependent_ar.speculator."


def _fill_padded(buffer: Tensor, values: Tensor) -> None:
    buffer.zero_()
    buffer[: len(values)] = values


def _fill_offsets(buffer: Tensor, starts: Tensor) -> None:
    """Padded requests start and end where the last real one ends."""
    buffer.copy_(starts[count_to(len(buffer), starts).clamp(max=len(starts) - 1)])


@fallback_for(_DRAFT_MODEL + "prepare_prefill_inputs", fused_on_ascend=True)
def prepare_draft_model_inputs(
    input_buffers: Any,
    input_batch: Any,
    last_sampled: Tensor,
    num_rejected: Tensor,
    expanded_input_ids: Tensor,
    expanded_positions: Tensor,
    last_token_indices: Tensor,
    max_num_reqs: int,
    max_model_len: int,
) -> int:
    """Each request's rows become its accepted tokens, the sampled one, then unused rows."""
    requests = input_batch.num_reqs
    total = input_batch.num_tokens + requests
    old_starts = input_batch.query_start_loc[: requests + 1]
    starts = old_starts + count_to(requests + 1, old_starts)
    kept = old_starts.diff() - num_rejected
    request, offset = spread(starts, total)
    first, beyond = old_starts[request], offset - kept[request]
    accepted = input_batch.input_ids[(first + offset) * (beyond < 0)] * (beyond < 0)
    sampled = last_sampled[input_batch.idx_mapping[request], 0]
    expanded_input_ids[:total] = torch.where(beyond == 0, sampled, accepted)
    positions = input_batch.positions[first] + offset
    torch.clamp(positions, max=max_model_len - 1, out=expanded_positions[:total])
    _fill_padded(last_token_indices, starts[:-1] + kept)
    seq_lens = (input_batch.seq_lens[:requests] + 1).clamp(max=max_model_len)
    _fill_padded(input_buffers.seq_lens, seq_lens)
    _fill_offsets(input_buffers.query_start_loc, starts)
    return total


@prepare_draft_model_inputs.tried_on
def _(w: SampleState) -> tuple[Any, ...]:
    outputs = (ints(9, TOKENS + 32), ints(9, TOKENS + 32).long(), ints(9, SLOTS).long())
    return w.buffers(), w.batch(), w.last_sampled, w.num_rejected, *outputs, SLOTS, 36


@fallback_for(_EAGLE + "prepare_prefill_inputs", fused_on_ascend=True)
def prepare_eagle_inputs(
    last_token_indices: Tensor,
    current_draft_step: Tensor,
    input_buffers: Any,
    input_batch: Any,
    num_sampled: Tensor,
    num_rejected: Tensor,
    last_sampled: Tensor,
    next_prefill_tokens: Tensor,
    max_num_reqs: int,
) -> Tensor:
    """Each hidden state is paired with the token that follows it."""
    requests, total, slots = input_batch.num_reqs, input_batch.num_tokens, input_batch.idx_mapping
    starts = input_batch.query_start_loc[: requests + 1]
    last = (starts[1:] - num_rejected - 1).long()
    following = torch.where(
        num_sampled > 0, last_sampled[slots, 0].int(), next_prefill_tokens[0, slots]
    )
    input_buffers.input_ids[: total - 1] = input_batch.input_ids[1:total].clamp(min=0)
    input_buffers.input_ids.index_copy_(0, last, following)
    input_buffers.positions[:total] = input_batch.positions[:total]
    _fill_padded(last_token_indices, last)
    _fill_padded(input_buffers.seq_lens, input_batch.seq_lens[:requests])
    _fill_offsets(input_buffers.query_start_loc, starts)
    current_draft_step.zero_()
    return last_token_indices


@prepare_eagle_inputs.tried_by
def _(w: SampleState, function: Any) -> Any:
    buffers, last, step = w.buffers(), ints(9, SLOTS).long(), torch.tensor(2)
    outcome = (w.num_sampled, w.num_rejected, w.last_sampled, ints(9, 1, SLOTS))
    function(last, step, buffers, w.batch(), *outcome, SLOTS)
    # Rows of rejected drafts hold whatever they held.
    rows = [slice(w.starts[i], last[i] + 1) for i in range(w.requests)]
    kept = [(buffers.input_ids[own], buffers.positions[own]) for own in rows]
    return kept, last, step, buffers.seq_lens, buffers.query_start_loc


@fallback_for(_EAGLE + "_prepare_decode_inputs_kernel", fused_on_ascend=True)
def prepare_eagle_decode_inputs(
    grid: Any,
    draft_tokens: Tensor,
    draft_tokens_stride: int,
    target_seq_lens: Tensor,
    num_rejected: Tensor,
    input_ids: Tensor,
    positions: Tensor,
    sample_src_positions: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    max_model_len: int,
    max_num_reqs: int,
    BLOCK_SIZE: int,
    ADVANCE_DRAFT_POSITIONS: bool,
) -> None:
    assert ADVANCE_DRAFT_POSITIONS, "every EAGLE pass writes a new position"
    requests = len(draft_tokens)
    input_ids[:requests] = draft_tokens
    sample_src_positions[:requests].add_(1)
    positions[:requests].add_(1).clamp_(max=max_model_len - 1)
    lengths = target_seq_lens[:requests] - num_rejected[:requests] + 1
    _fill_padded(seq_lens, lengths.clamp(max=max_model_len))
    query_start_loc.copy_(count_to(max_num_reqs + 1, seq_lens).clamp(max=requests))


@prepare_eagle_decode_inputs.tried_by
def _(w: SampleState, kernel: Any) -> Any:
    b, sources, drafts = w.buffers(), ints(9, SLOTS).long(), ints(VOCAB, w.requests, K).long()
    kernel[(w.requests + 1,)](
        *(drafts[:, 0], K, w.seq_lens, w.num_rejected, b.input_ids, b.positions, sources),
        *(b.query_start_loc, b.seq_lens, 30, SLOTS),
        BLOCK_SIZE=1024,
        ADVANCE_DRAFT_POSITIONS=True,
    )
    return b, sources


@fallback_for(_EAGLE + "update_draft_inputs", fused_on_ascend=True)
def update_eagle_inputs(
    draft_tokens: Tensor,
    current_draft_step: Tensor,
    hidden_states: Tensor,
    output_draft_tokens: Tensor,
    next_input_hidden_states: Tensor,
    input_buffers: Any,
    sample_src_positions: Tensor,
    num_reqs: int,
    max_model_len: Tensor,
    num_speculative_steps: int,
    advance_draft_positions: bool = True,
) -> None:
    """Unlike upstream's kernel it also advances after the last pass, where nothing reads it."""
    assert advance_draft_positions, "every EAGLE pass writes a new position"
    drafts = output_draft_tokens[:num_reqs]
    is_current = count_to(drafts.shape[1], drafts) == current_draft_step
    torch.where(is_current, draft_tokens[:num_reqs, None], drafts, out=drafts)
    sample_src_positions[:num_reqs].add_(1)
    input_buffers.input_ids[:num_reqs] = draft_tokens[:num_reqs]
    next_input_hidden_states[:num_reqs] = hidden_states[:num_reqs]
    positions, seq_lens = input_buffers.positions[:num_reqs], input_buffers.seq_lens[:num_reqs]
    torch.minimum(positions + 1, max_model_len - 1, out=positions)
    torch.minimum(seq_lens + 1, max_model_len, out=seq_lens)


@update_eagle_inputs.tried_on
def _(w: SampleState) -> tuple[Any, ...]:
    given = (ints(VOCAB, w.requests).long(), ints(K - 1).long(), torch.randn(w.requests, 8))
    outputs = (ints(9, SLOTS, K).long(), torch.randn(SLOTS, 8), w.buffers(), ints(9, SLOTS).long())
    return *given, *outputs, w.requests, torch.tensor(30, dtype=torch.int32), K
