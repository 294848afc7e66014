"""The stand-in for the kernel that feeds DFlash and DSpark."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.attention.backends.utils import PAD_SLOT_ID

from vllm_ascend_spec.ascend.ops.fallbacks.fallback import fallback_for
from vllm_ascend_spec.ascend.ops.fallbacks.sample_state import (
    SLOTS,
    TOKENS,
    VOCAB,
    K,
    SampleState,
    choice,
    ints,
)
from vllm_ascend_spec.ascend.ops.operators.attention import NULL_BLOCK
from vllm_ascend_spec.speculation.tensors import count_to, read, spread


def _fill(buffer: Tensor, values: Tensor, padding: int) -> None:
    buffer.fill_(padding)
    buffer[: values.numel()].view_as(values).copy_(values)


@fallback_for("spec_decode.dflash.speculator.prepare_dflash_inputs")
def prepare_block_inputs(
    input_buffers: Any,
    query_slot_mapping: Tensor,
    context_positions: Tensor,
    context_slot_mapping: Tensor,
    sample_indices: Tensor,
    sample_pos: Tensor,
    sample_idx_mapping: Tensor,
    temperature: Tensor,
    seeds: Tensor,
    input_batch: Any,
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
    """The accepted rows join the context. Each block is then the next token, and masks.

    Unlike upstream's kernel it also marks the rows past the last request, which a graph has, and
    copies the sampling settings of every slot. And a row past `max_model_len` writes no key:
    upstream gives it a place in the request's last block, over a key that is still read.
    """
    assert cp_size == 1, "context parallelism is refused"
    requests, tokens = num_reqs_override or input_batch.num_reqs, input_batch.num_tokens
    starts, slots = input_batch.query_start_loc[: requests + 1], input_batch.idx_mapping[:requests]
    ends = starts[1:] - num_rejected[:requests]

    def in_the_cache(request: Tensor, positions: Tensor) -> Tensor:
        blocks = read(block_table, request, positions // block_size)
        places = positions % block_size + blocks.long() * block_stride
        return places.where(blocks != NULL_BLOCK, PAD_SLOT_ID)

    request, _ = spread(starts, tokens)
    is_kept = count_to(tokens, ends) < ends[request]
    positions = torch.mul(input_batch.positions[:tokens], is_kept, out=context_positions[:tokens])
    context_slot_mapping[:tokens] = in_the_cache(request, positions).where(is_kept, PAD_SLOT_ID)

    request, row = count_to(requests, ends)[:, None], count_to(num_query_per_req, ends)
    positions = input_batch.positions[ends - 1][:, None] + (row + 1)
    following = next_prefill_tokens.view(-1)[slots]
    anchors = last_sampled[slots, 0].int().where(num_sampled[:requests] > 0, following)
    _fill(input_buffers.input_ids, anchors[:, None].where(row == 0, parallel_drafting_token_id), 0)
    _fill(input_buffers.positions, positions.clamp(max=max_model_len - 1), 0)
    _fill(input_buffers.seq_lens, (positions[:, -1] + 1).clamp(max=max_model_len), 0)
    query_slots = in_the_cache(request, positions).where(positions < max_model_len, PAD_SLOT_ID)
    _fill(query_slot_mapping, query_slots, PAD_SLOT_ID)
    input_buffers.is_padding.fill_(True)[: positions.numel()].fill_(False)
    firsts = count_to(max_num_reqs + 1, ends).clamp(max=requests) * num_query_per_req
    input_buffers.query_start_loc.copy_(firsts)

    # A row predicts the token after it if the anchor does, and otherwise its own.
    sampled = slice(-num_speculative_steps, None)
    _fill(sample_indices, request * num_query_per_req + row[sampled], 0)
    _fill(sample_pos, positions[:, sampled] + int(sample_from_anchor), 0)
    _fill(sample_idx_mapping, slots[:, None].expand(-1, num_speculative_steps), -1)
    temperature.copy_(input_temperature)
    seeds.copy_(input_seeds)


@prepare_block_inputs.tried_by
def _(w: SampleState, function: Any) -> Any:
    buffers, batch, from_anchor = w.buffers(), w.batch(), bool(ints(2))
    batch.num_scheduled_tokens = np.diff(batch.query_start_loc_np)
    rows = [ints(9, TOKENS + 32).long() for _ in range(3)]
    samples = [ints(9, SLOTS * K).long() for _ in range(3)]
    copies, sampling = ((choice(0.0, 0.7), ints(99, SLOTS).long()) for _ in range(2))
    outcome = (w.num_sampled, w.num_rejected, w.last_sampled, ints(VOCAB, 1, SLOTS))
    # Some blocks are null, and some requests reach past the table and the model's length.
    cache = (ints(9, SLOTS, 8), 4, 4, 0, 1, 1)
    sizes = (K + (not from_anchor), K, SLOTS, TOKENS + 32, 30, from_anchor)
    function(buffers, *rows, *samples, *copies, batch, *outcome, *sampling, *cache, 69, *sizes)
    # Upstream's rows past the model's length write keys, and ours do not.
    lasts = batch.positions[batch.query_start_loc[1 : batch.num_reqs + 1] - 1 - w.num_rejected]
    is_past = (lasts[:, None] + 1 + count_to(sizes[0], lasts) >= sizes[4]).flatten()
    rows[0][: len(is_past)].masked_fill_(is_past, PAD_SLOT_ID)
    return buffers, rows, samples, [each[w.slots] for each in copies]
