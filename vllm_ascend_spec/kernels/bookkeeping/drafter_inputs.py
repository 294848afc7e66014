"""Stand-ins for the kernels that feed a draft model and an EAGLE head."""

from typing import Any

import torch
from torch import Tensor

from vllm_ascend_spec.kernels.rows import Launchable, count_to, locate


def _fill_padded(buffer: Tensor, values: Tensor) -> None:
    buffer.zero_()
    buffer[: len(values)] = values


def _fill_offsets(buffer: Tensor, starts: Tensor) -> None:
    """Padded requests start and end where the last real one ends."""
    buffer.copy_(starts[count_to(len(buffer), starts).clamp(max=len(starts) - 1)])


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
    request, offset = locate(starts, total)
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


@Launchable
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
    column = current_draft_step.expand(num_reqs, 1)
    output_draft_tokens[:num_reqs].scatter_(1, column, draft_tokens[:num_reqs, None])
    sample_src_positions[:num_reqs].add_(1)
    input_buffers.input_ids[:num_reqs] = draft_tokens[:num_reqs]
    next_input_hidden_states[:num_reqs] = hidden_states[:num_reqs]
    positions, seq_lens = input_buffers.positions[:num_reqs], input_buffers.seq_lens[:num_reqs]
    torch.minimum(positions + 1, max_model_len - 1, out=positions)
    torch.minimum(seq_lens + 1, max_model_len, out=seq_lens)
