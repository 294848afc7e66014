"""Torch fallbacks for the kernels that prepare a step's inputs and record its outcome."""

from typing import Any

import torch
from torch import Tensor

from vllm_ascend_spec.ascend.ops.fallbacks.fallback import fallback_for
from vllm_ascend_spec.ascend.ops.fallbacks.sample_state import (
    LENGTH,
    MAX_TOKENS,
    SLOTS,
    VOCAB,
    K,
    SampleState,
    ints,
)
from vllm_ascend_spec.speculation.tensors import add_where, count_to, put_where, read, spread
from vllm_ascend_spec.upstream import releases


@fallback_for("input_batch.prepare_prefill_inputs", fused_on_ascend=True)
def prepare_prefill_inputs(
    input_ids: Tensor,
    next_prefill_tokens: Tensor,  # [lookahead, slots]
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    all_token_ids: Tensor,  # [slots, max_model_len]
    prefill_len: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    """Copies each prefill chunk to `input_ids`, and what follows it to `next_prefill_tokens`."""
    starts = query_start_loc[: len(idx_mapping) + 1]
    computed = num_computed_tokens[idx_mapping]
    prefill_lens = prefill_len[idx_mapping]
    prefilling = computed < prefill_lens
    request, offset = spread(starts, len(input_ids))
    tokens = read(all_token_ids, idx_mapping[request], computed[request] + offset)
    wanted = prefilling[request] & (offset < starts.diff()[request])
    torch.where(wanted, tokens, input_ids, out=input_ids)

    ahead = computed + starts.diff() + count_to(len(next_prefill_tokens), computed)[:, None]
    following = read(all_token_ids, idx_mapping, ahead) * (ahead < prefill_lens)
    following = torch.where(prefilling, following, next_prefill_tokens[:, idx_mapping])
    next_prefill_tokens.index_copy_(1, idx_mapping, following)


@prepare_prefill_inputs.sample_inputs
def _(state: SampleState) -> tuple[Any, ...]:
    return (
        ints(9, MAX_TOKENS),  # input_ids
        ints(9, 2, SLOTS),  # next_prefill_tokens
        state.slots,
        state.starts,
        state.tokens,
        state.prefill_len,
        state.computed,
    )


@fallback_for("input_batch.prepare_pos_seq_lens", fused_on_ascend=True)
def prepare_pos_seq_lens(
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    num_computed_tokens: Tensor,
    pos: Tensor,
    seq_lens: Tensor,
) -> None:
    requests = len(idx_mapping)
    starts = query_start_loc[: requests + 1]
    computed = num_computed_tokens[idx_mapping]
    query_lens = starts.diff()
    seq_lens.zero_()
    torch.add(computed, query_lens, out=seq_lens[:requests])
    request, offset = spread(starts, len(pos))
    torch.where(offset < query_lens[request], computed[request] + offset, pos, out=pos)


@prepare_pos_seq_lens.sample_inputs
def _(state: SampleState) -> tuple[Any, ...]:
    positions = ints(9, MAX_TOKENS).long()
    seq_lens = ints(9, SLOTS)
    return state.slots, state.starts, state.computed, positions, seq_lens


@fallback_for("input_batch.combine_sampled_and_draft_tokens", fused_on_ascend=True)
def combine_sampled_and_draft_tokens(
    input_ids: Tensor,
    idx_mapping: Tensor,
    last_sampled_tokens: Tensor,  # [slots, 1]
    query_start_loc: Tensor,
    seq_lens: Tensor,
    prefill_len: Tensor,
    draft_tokens: Tensor,  # [slots, k]
    cu_num_logits: Tensor,  # [requests + 1]
    num_logits: int,
    num_new_sampled_tokens: int = 1,
) -> Tensor:
    """Writes the last sampled token and the draft tokens to `input_ids`. Returns logits_indices."""
    assert num_new_sampled_tokens == 1, "only diffusion models sample none"
    request, step = spread(cu_num_logits, num_logits)
    from_end = step - cu_num_logits.diff()[request]  # -1 in a request's last row
    logits_indices = query_start_loc[1:][request] + from_end
    slots = idx_mapping[request]
    tokens = torch.cat([last_sampled_tokens, draft_tokens], dim=1)[slots, step]
    past_prompt = seq_lens[request] + from_end >= prefill_len[slots]
    tokens = torch.where(past_prompt, tokens.int(), input_ids[logits_indices])
    input_ids.index_copy_(0, logits_indices, tokens)
    return logits_indices


@combine_sampled_and_draft_tokens.sample_inputs
def _(state: SampleState) -> tuple[Any, ...]:
    return (
        state.input_ids,
        state.slots,
        state.last_sampled,
        state.starts,
        state.seq_lens,
        state.prefill_len,
        ints(VOCAB, SLOTS, K, low=-1).long(),  # draft_tokens
        state.cu_logits,
        state.rows,
    )


@fallback_for("input_batch.expand_idx_mapping", fused_on_ascend=True)
def expand_idx_mapping(
    idx_mapping: Tensor, total_num_logits: int, cu_num_logits: Tensor, max_expand_len: int
) -> tuple[Tensor, Tensor]:
    request, step = spread(cu_num_logits, total_num_logits)
    return idx_mapping[request], step.int()


@expand_idx_mapping.sample_inputs
def _(state: SampleState) -> tuple[Any, ...]:
    return state.slots, state.rows, state.cu_logits, K + 1


@fallback_for("input_batch.get_num_sampled_and_rejected", fused_on_ascend=True)
def get_num_sampled_and_rejected(
    num_sampled: Tensor,
    seq_lens: Tensor,
    cu_num_logits: Tensor,
    idx_mapping: Tensor,
    prefill_len: Tensor,
    single_token: bool = False,  # If so, `num_sampled` arrives uninitialized.
) -> tuple[Tensor, Tensor]:
    past_prefill = seq_lens[: len(idx_mapping)] >= prefill_len[idx_mapping]
    if single_token:
        num_sampled.copy_(past_prefill)
    else:
        num_sampled *= past_prefill
    return num_sampled, (cu_num_logits.diff() - num_sampled) * past_prefill


@get_num_sampled_and_rejected.sample_inputs
def _(state: SampleState) -> tuple[Any, ...]:
    return (
        state.num_sampled.clamp(min=1),
        state.seq_lens,
        state.cu_logits,
        state.slots,
        state.prefill_len,
        *([bool(ints(2))] if releases.passes_single_token() else []),
    )


@fallback_for("input_batch.post_update", fused_on_ascend=True)
def post_update(
    idx_mapping: Tensor,  # [requests]; -1 for a request that has left
    num_computed_tokens: Tensor,
    last_sampled_tokens: Tensor,
    output_bin_counts: Tensor | None,  # [slots, vocab]
    sampled_tokens: Tensor,  # [requests, k + 1]; valid up to num_sampled
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_start_loc: Tensor | None,
    all_token_ids: Tensor,
    total_len: Tensor,
    draft_tokens: Tensor | None = None,  # [requests, k]
    draft_tokens_out: Tensor | None = None,  # [slots, k]
) -> None:
    """Appends the sampled tokens to each request's history, and advances its counters."""
    present = idx_mapping >= 0
    slots = idx_mapping[:, None]
    if draft_tokens is not None and draft_tokens_out is not None:
        width = draft_tokens.shape[1]
        places = slots * width + count_to(width, slots)
        put_where(draft_tokens_out, places, draft_tokens, present[:, None].expand_as(places))

    counts = num_sampled * present
    steps = count_to(sampled_tokens.shape[1], slots)
    new = steps < counts[:, None]
    columns = total_len[slots] + steps
    capacity = all_token_ids.shape[1]
    put_where(all_token_ids, slots * capacity + columns, sampled_tokens, new & (columns < capacity))
    if output_bin_counts is not None:
        add_where(output_bin_counts, slots * output_bin_counts.shape[1] + sampled_tokens, 1, new)
    last = sampled_tokens.gather(1, (counts - 1).clamp(min=0).long()[:, None])
    put_where(last_sampled_tokens, slots, last, new[:, :1])
    add_where(total_len, idx_mapping, counts, present)
    advance = -num_rejected
    if query_start_loc is not None:
        advance += query_start_loc[: len(idx_mapping) + 1].diff()
    add_where(num_computed_tokens, idx_mapping, advance, present)


@post_update.sample_inputs
def _(state: SampleState) -> tuple[Any, ...]:
    # On an earlier pipeline stage, requests may have left, and draft tokens arrive too.
    is_earlier_stage = bool(ints(2))
    if is_earlier_stage:
        slots = state.slots.masked_fill(ints(3, state.requests) == 0, -1)
        output_bin_counts = None
        drafts_in_and_out = [ints(9, state.requests, K).long(), ints(9, SLOTS, K).long()]
    else:
        slots = state.slots
        output_bin_counts = ints(3, SLOTS, VOCAB)
        drafts_in_and_out = []
    return (
        slots,
        state.computed,
        state.last_sampled,
        output_bin_counts,
        ints(4, state.requests, K + 1).long(),  # sampled_tokens
        state.num_sampled,
        state.num_rejected,
        None if is_earlier_stage else state.starts,
        state.tokens,
        state.total_len,
        *drafts_in_and_out,
    )


@fallback_for("input_batch.post_update_num_computed_tokens", fused_on_ascend=True)
def post_update_num_computed_tokens(
    idx_mapping: Tensor, num_computed_tokens: Tensor, query_start_loc: Tensor
) -> None:
    num_computed_tokens.index_add_(0, idx_mapping, query_start_loc[: len(idx_mapping) + 1].diff())


@post_update_num_computed_tokens.sample_inputs
def _(state: SampleState) -> tuple[Any, ...]:
    return state.slots, state.computed, state.starts


@fallback_for("buffer_utils._apply_write_kernel")
def apply_write(
    grid: Any,
    output: Tensor,
    output_stride: int,
    rows: Tensor,  # [writes]
    columns: Tensor,  # [writes]; where each write starts
    contents: Tensor,  # the values of all writes, end to end
    ends: Tensor,  # [writes]; where each write's values end in `contents`
    group_ids: None,
    **constants: Any,
) -> None:
    """Applies the staged writes of a `StagedWriteTensor`, each a run of values in one row."""
    write, offset = spread(torch.nn.functional.pad(ends, (1, 0)), len(contents))
    places = (rows.long() * output_stride + columns)[write] + offset
    output.view(-1).index_copy_(0, places, contents)


@apply_write.sample_run
def _(state: SampleState, kernel: Any) -> Any:
    output = ints(9, SLOTS, LENGTH)
    ends = ints(9, state.requests, low=1).cumsum(0).int()
    columns = ints(30, state.requests)
    contents = ints(99, int(ends[-1]))
    kernel[state.requests, 1](
        output,
        LENGTH,
        state.slots.int(),
        columns,
        contents,
        ends,
        None,
        BLOCK_SIZE=16,
        MULTI_GROUP=False,
    )
    return output
