"""The torch fallback for the kernel that prepares the inputs of DFlash and DSpark."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.attention.backends.utils import PAD_SLOT_ID
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers

from vllm_ascend_spec.ascend.ops.fallbacks.fallback import fallback_for
from vllm_ascend_spec.ascend.ops.fallbacks.sample_state import (
    MAX_TOKENS,
    SLOTS,
    VOCAB,
    K,
    SampleState,
    ints,
    per_slot,
)
from vllm_ascend_spec.ascend.ops.operators.attention import NULL_BLOCK
from vllm_ascend_spec.speculation.tensors import count_to, read, spread
from vllm_ascend_spec.upstream import releases


def _fill(buffer: Tensor, values: Tensor, padding: int) -> None:
    """Writes the flattened values at the start of the buffer, and `padding` after them."""
    buffer.fill_(padding)
    buffer[: values.numel()].view_as(values).copy_(values)


@fallback_for("spec_decode.dflash.speculator.prepare_dflash_inputs")
def prepare_block_inputs(
    input_buffers: InputBuffers,
    query_slot_mapping: Tensor,
    context_positions: Tensor,
    context_slot_mapping: Tensor,
    sample_indices: Tensor,
    sample_pos: Tensor,
    sample_idx_mapping: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    input_batch: InputBatch,
    num_sampled: Tensor,
    num_rejected: Tensor,
    last_sampled: Tensor,
    next_prefill_tokens: Tensor,
    input_temperature: Tensor,
    input_seeds: Tensor,
    block_table: Tensor,
    block_size: int,
    block_stride: int,
    cp_rank: int,
    cp_size: int,
    cp_interleave: int,
    parallel_drafting_token_id: int,
    num_query_per_req: int,
    num_speculative_steps: int,
    max_num_reqs: int,
    max_num_tokens: int,
    max_model_len: int,
    sample_from_anchor: bool = False,
    num_reqs_override: int | None = None,
) -> None:
    """Adds the accepted rows to the drafter's context, and lays out each request's query block.

    A block is the request's next token (the anchor), followed by mask tokens.

    This differs from vLLM's kernel in three ways. It marks the rows past the last request as
    padding, because a graph runs them. It copies the sampling settings of every slot. And a row
    past `max_model_len` writes no KV, where vLLM 0.35 gives it a place in the request's last KV
    block, over an entry that is still read.
    """
    assert cp_size == 1, "context parallelism is refused"
    requests = num_reqs_override or input_batch.num_reqs
    tokens = input_batch.num_tokens
    starts = input_batch.query_start_loc[: requests + 1]
    slots = input_batch.idx_mapping[:requests]
    ends = starts[1:] - num_rejected[:requests]

    def slot_mapping_of(request: Tensor, positions: Tensor) -> Tensor:
        blocks = read(block_table, request, positions // block_size)
        places = positions % block_size + blocks.long() * block_stride
        return places.where(blocks != NULL_BLOCK, PAD_SLOT_ID)

    # The context is the target's rows, without the rejected ones.
    request, _ = spread(starts, tokens)
    is_kept = count_to(tokens, ends) < ends[request]
    positions = torch.mul(input_batch.positions[:tokens], is_kept, out=context_positions[:tokens])
    context_slot_mapping[:tokens] = slot_mapping_of(request, positions).where(is_kept, PAD_SLOT_ID)

    # The query blocks are [requests, num_query_per_req].
    request = count_to(requests, ends)[:, None]
    row = count_to(num_query_per_req, ends)
    positions = input_batch.positions[ends - 1][:, None] + (row + 1)
    next_prompt_tokens = next_prefill_tokens.view(-1)[slots]
    anchors = last_sampled[slots, 0].int().where(num_sampled[:requests] > 0, next_prompt_tokens)
    _fill(input_buffers.input_ids, anchors[:, None].where(row == 0, parallel_drafting_token_id), 0)
    _fill(input_buffers.positions, positions.clamp(max=max_model_len - 1), 0)
    _fill(input_buffers.seq_lens, (positions[:, -1] + 1).clamp(max=max_model_len), 0)
    query_slots = slot_mapping_of(request, positions).where(positions < max_model_len, PAD_SLOT_ID)
    _fill(query_slot_mapping, query_slots, PAD_SLOT_ID)
    input_buffers.is_padding.fill_(True)[: positions.numel()].fill_(False)
    query_starts = count_to(max_num_reqs + 1, ends).clamp(max=requests) * num_query_per_req
    input_buffers.query_start_loc.copy_(query_starts)

    # With `sample_from_anchor` a row predicts the next position's token, and otherwise its own.
    sampled = slice(-num_speculative_steps, None)
    _fill(sample_indices, request * num_query_per_req + row[sampled], 0)
    _fill(sample_pos, positions[:, sampled] + int(sample_from_anchor), 0)
    _fill(sample_idx_mapping, slots[:, None].expand(-1, num_speculative_steps), -1)
    temperature.copy_(input_temperature)
    seeds.copy_(input_seeds)


@prepare_block_inputs.sample_run
def _(state: SampleState, function: Any) -> Any:
    buffers = state.buffers()
    batch = state.batch()
    batch.num_scheduled_tokens = np.diff(batch.query_start_loc_np)
    from_anchor = bool(ints(2))
    block_rows = K if from_anchor else K + 1
    max_model_len = 30  # some requests reach past this, and past the block table
    token_outputs = [ints(9, MAX_TOKENS).long() for _ in range(3)]
    sample_outputs = [ints(9, SLOTS * K).long() for _ in range(3)]
    temperature = per_slot(0.0, 0.7)
    seeds = ints(99, SLOTS).long()
    function(
        buffers,
        *token_outputs,
        *sample_outputs,
        temperature,
        seeds,
        batch,
        state.num_sampled,
        state.num_rejected,
        state.last_sampled,
        input_temperature=per_slot(0.0, 0.7),
        input_seeds=ints(99, SLOTS).long(),
        next_prefill_tokens=ints(VOCAB, 1, SLOTS),
        block_table=ints(9, SLOTS, 8),  # some blocks are null
        block_size=4,
        block_stride=4,
        cp_rank=0,
        cp_size=1,
        cp_interleave=1,
        parallel_drafting_token_id=69,
        num_query_per_req=block_rows,
        num_speculative_steps=K,
        max_num_reqs=SLOTS,
        max_num_tokens=MAX_TOKENS,
        max_model_len=max_model_len,
        sample_from_anchor=from_anchor,
    )
    if releases.dflash_writes_past_the_context():  # Ours does not, so those rows are left out.
        last_rows = batch.query_start_loc[1 : batch.num_reqs + 1] - 1 - state.num_rejected
        positions = batch.positions[last_rows][:, None] + 1 + count_to(block_rows, last_rows)
        is_past = (positions >= max_model_len).flatten()
        query_slot_mapping = token_outputs[0]
        query_slot_mapping[: len(is_past)].masked_fill_(is_past, PAD_SLOT_ID)
    return buffers, token_outputs, sample_outputs, [temperature[state.slots], seeds[state.slots]]
