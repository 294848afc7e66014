"""Torch fallbacks for the kernels that prepare the inputs of a draft model or an EAGLE head."""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers

from vllm_ascend_spec.ascend.ops.fallbacks.fallback import fallback_for
from vllm_ascend_spec.ascend.ops.fallbacks.sample_state import (
    MAX_TOKENS,
    SLOTS,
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
    """Writes `query_start_loc`. Padded requests start and end where the last real one ends."""
    buffer.copy_(starts[count_to(len(buffer), starts).clamp(max=len(starts) - 1)])


@fallback_for(_DRAFT_MODEL + "prepare_prefill_inputs", fused_on_ascend=True)
def prepare_draft_model_inputs(
    input_buffers: InputBuffers,
    input_batch: InputBatch,
    last_sampled: Tensor,
    num_rejected: Tensor,
    expanded_input_ids: Tensor,
    expanded_positions: Tensor,
    last_token_indices: Tensor,
    max_num_reqs: int,
    max_model_len: int,
) -> int:
    """Lays out the first draft step, with one more row a request, and returns the row count.

    A request's rows are its accepted tokens, the sampled token, and then an unused row for each
    rejected token.
    """
    requests = input_batch.num_reqs
    total = input_batch.num_tokens + requests
    old_starts = input_batch.query_start_loc[: requests + 1]
    starts = old_starts + count_to(requests + 1, old_starts)
    num_kept = old_starts.diff() - num_rejected
    request, offset = spread(starts, total)
    first_row = old_starts[request]
    past_kept = offset - num_kept[request]  # 0 in the row of the sampled token
    accepted = input_batch.input_ids[(first_row + offset) * (past_kept < 0)] * (past_kept < 0)
    sampled = last_sampled[input_batch.idx_mapping[request], 0]
    expanded_input_ids[:total] = torch.where(past_kept == 0, sampled, accepted)
    positions = input_batch.positions[first_row] + offset
    torch.clamp(positions, max=max_model_len - 1, out=expanded_positions[:total])
    _fill_padded(last_token_indices, starts[:-1] + num_kept)
    seq_lens = (input_batch.seq_lens[:requests] + 1).clamp(max=max_model_len)
    _fill_padded(input_buffers.seq_lens, seq_lens)
    _fill_offsets(input_buffers.query_start_loc, starts)
    return total


@prepare_draft_model_inputs.sample_inputs
def _(state: SampleState) -> tuple[Any, ...]:
    expanded_input_ids = ints(9, MAX_TOKENS)
    expanded_positions = ints(9, MAX_TOKENS).long()
    last_token_indices = ints(9, SLOTS).long()
    return (
        state.buffers(),
        state.batch(),
        state.last_sampled,
        state.num_rejected,
        expanded_input_ids,
        expanded_positions,
        last_token_indices,
        SLOTS,
        36,  # max_model_len
    )


@fallback_for(_EAGLE + "prepare_prefill_inputs", fused_on_ascend=True)
def prepare_eagle_inputs(
    last_token_indices: Tensor,
    current_draft_step: Tensor,
    input_buffers: InputBuffers,
    input_batch: InputBatch,
    num_sampled: Tensor,
    num_rejected: Tensor,
    last_sampled: Tensor,
    next_prefill_tokens: Tensor,
    max_num_reqs: int,
) -> Tensor:
    """Shifts the input ids by one, to pair each hidden state with the token that follows it."""
    requests = input_batch.num_reqs
    total = input_batch.num_tokens
    slots = input_batch.idx_mapping
    starts = input_batch.query_start_loc[: requests + 1]
    last = (starts[1:] - num_rejected - 1).long()
    # The last kept row gets the sampled token or, in the middle of a prefill, the prompt's next.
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


@prepare_eagle_inputs.sample_run
def _(state: SampleState, function: Any) -> Any:
    buffers = state.buffers()
    last_token_indices = ints(9, SLOTS).long()
    draft_step = torch.tensor(2)
    function(
        last_token_indices,
        draft_step,
        buffers,
        state.batch(),
        state.num_sampled,
        state.num_rejected,
        state.last_sampled,
        ints(9, 1, SLOTS),  # next_prefill_tokens
        SLOTS,
    )
    # The rows of rejected draft tokens are undefined, so the comparison leaves them out.
    kept_rows = [slice(state.starts[i], last_token_indices[i] + 1) for i in range(state.requests)]
    kept = [(buffers.input_ids[rows], buffers.positions[rows]) for rows in kept_rows]
    return kept, last_token_indices, draft_step, buffers.seq_lens, buffers.query_start_loc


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
    """Lays out the second draft step, which has one row a request."""
    assert ADVANCE_DRAFT_POSITIONS, "every EAGLE pass writes a new position"
    requests = len(draft_tokens)
    input_ids[:requests] = draft_tokens
    sample_src_positions[:requests].add_(1)
    positions[:requests].add_(1).clamp_(max=max_model_len - 1)
    lengths = target_seq_lens[:requests] - num_rejected[:requests] + 1
    _fill_padded(seq_lens, lengths.clamp(max=max_model_len))
    query_start_loc.copy_(count_to(max_num_reqs + 1, seq_lens).clamp(max=requests))


@prepare_eagle_decode_inputs.sample_run
def _(state: SampleState, kernel: Any) -> Any:
    buffers = state.buffers()
    sample_src_positions = ints(9, SLOTS).long()
    draft_tokens = ints(VOCAB, state.requests, K).long()
    kernel[(state.requests + 1,)](
        draft_tokens[:, 0],
        K,  # draft_tokens_stride
        state.seq_lens,
        state.num_rejected,
        buffers.input_ids,
        buffers.positions,
        sample_src_positions,
        buffers.query_start_loc,
        buffers.seq_lens,
        30,  # max_model_len
        SLOTS,
        BLOCK_SIZE=1024,
        ADVANCE_DRAFT_POSITIONS=True,
    )
    return buffers, sample_src_positions


@fallback_for(_EAGLE + "update_draft_inputs", fused_on_ascend=True)
def update_eagle_inputs(
    draft_tokens: Tensor,
    current_draft_step: Tensor,
    hidden_states: Tensor,
    output_draft_tokens: Tensor,
    next_input_hidden_states: Tensor,
    input_buffers: InputBuffers,
    sample_src_positions: Tensor,
    num_reqs: int,
    max_model_len: Tensor,
    num_speculative_steps: int,
    advance_draft_positions: bool = True,
) -> None:
    """Records one draft step's tokens, and makes them the input of the next step.

    Unlike vLLM's kernel, it also advances the inputs after the last step, when nothing reads them.
    """
    assert advance_draft_positions, "every EAGLE pass writes a new position"
    drafts = output_draft_tokens[:num_reqs]
    is_current = count_to(drafts.shape[1], drafts) == current_draft_step
    torch.where(is_current, draft_tokens[:num_reqs, None], drafts, out=drafts)
    sample_src_positions[:num_reqs].add_(1)
    input_buffers.input_ids[:num_reqs] = draft_tokens[:num_reqs]
    next_input_hidden_states[:num_reqs] = hidden_states[:num_reqs]
    positions = input_buffers.positions[:num_reqs]
    seq_lens = input_buffers.seq_lens[:num_reqs]
    torch.minimum(positions + 1, max_model_len - 1, out=positions)
    torch.minimum(seq_lens + 1, max_model_len, out=seq_lens)


@update_eagle_inputs.sample_inputs
def _(state: SampleState) -> tuple[Any, ...]:
    return (
        ints(VOCAB, state.requests).long(),  # draft_tokens
        ints(K - 1).long(),  # current_draft_step, which is never the last
        torch.randn(state.requests, 8),  # hidden_states
        ints(9, SLOTS, K).long(),  # output_draft_tokens
        torch.randn(SLOTS, 8),  # next_input_hidden_states
        state.buffers(),
        ints(9, SLOTS).long(),  # sample_src_positions
        state.requests,
        torch.tensor(30, dtype=torch.int32),  # max_model_len
        K,
    )
