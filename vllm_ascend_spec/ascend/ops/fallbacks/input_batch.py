"""Stand-ins for the kernels that prepare a step's inputs and record its outcome."""

from typing import Any

import torch
from torch import Tensor

from vllm_ascend_spec.ascend.ops.fallbacks.fallback import fallback_for
from vllm_ascend_spec.ascend.ops.fallbacks.sample_state import (
    LENGTH,
    SLOTS,
    TOKENS,
    VOCAB,
    K,
    SampleState,
    ints,
)
from vllm_ascend_spec.speculation.tensors import add_where, count_to, put_where, read, spread


@fallback_for("input_batch.prepare_prefill_inputs", fused_on_ascend=True)
def prepare_prefill_inputs(
    input_ids: Tensor,
    next_prefill_tokens: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    all_token_ids: Tensor,
    prefill_len: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    starts = query_start_loc[: len(idx_mapping) + 1]
    done, lengths = num_computed_tokens[idx_mapping], prefill_len[idx_mapping]
    prefilling = done < lengths
    request, offset = spread(starts, len(input_ids))
    tokens = read(all_token_ids, idx_mapping[request], done[request] + offset)
    wanted = prefilling[request] & (offset < starts.diff()[request])
    torch.where(wanted, tokens, input_ids, out=input_ids)

    ahead = done + starts.diff() + count_to(len(next_prefill_tokens), done)[:, None]
    following = read(all_token_ids, idx_mapping, ahead) * (ahead < lengths)
    following = torch.where(prefilling, following, next_prefill_tokens[:, idx_mapping])
    next_prefill_tokens.index_copy_(1, idx_mapping, following)


@prepare_prefill_inputs.tried_on
def _(w: SampleState) -> tuple[Any, ...]:
    return (
        ints(9, TOKENS + 32),
        ints(9, 2, SLOTS),
        w.slots,
        w.starts,
        w.tokens,
        w.prefill_len,
        w.computed,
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
    done, lengths = num_computed_tokens[idx_mapping], starts.diff()
    seq_lens.zero_()
    torch.add(done, lengths, out=seq_lens[:requests])
    request, offset = spread(starts, len(pos))
    torch.where(offset < lengths[request], done[request] + offset, pos, out=pos)


@prepare_pos_seq_lens.tried_on
def _(w: SampleState) -> tuple[Any, ...]:
    return w.slots, w.starts, w.computed, ints(9, TOKENS + 32).long(), ints(9, SLOTS)


@fallback_for("input_batch.combine_sampled_and_draft_tokens", fused_on_ascend=True)
def combine_sampled_and_draft_tokens(
    input_ids: Tensor,
    idx_mapping: Tensor,
    last_sampled_tokens: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    prefill_len: Tensor,
    draft_tokens: Tensor,
    cu_num_logits: Tensor,
    num_logits: int,
    num_new_sampled_tokens: int = 1,
) -> Tensor:
    assert num_new_sampled_tokens == 1, "only diffusion models sample none"
    request, step = spread(cu_num_logits, num_logits)
    from_end = step - cu_num_logits.diff()[request]
    logits_indices = query_start_loc[1:][request] + from_end
    slots = idx_mapping[request]
    tokens = torch.cat([last_sampled_tokens, draft_tokens], dim=1)[slots, step]
    past_prompt = seq_lens[request] + from_end >= prefill_len[slots]
    tokens = torch.where(past_prompt, tokens.int(), input_ids[logits_indices])
    input_ids.index_copy_(0, logits_indices, tokens)
    return logits_indices


@combine_sampled_and_draft_tokens.tried_on
def _(w: SampleState) -> tuple[Any, ...]:
    drafts = ints(VOCAB, SLOTS, K, low=-1).long()
    lengths = (w.starts, w.seq_lens, w.prefill_len)
    return w.input_ids, w.slots, w.last_sampled, *lengths, drafts, w.cu_logits, w.rows


@fallback_for("input_batch.expand_idx_mapping", fused_on_ascend=True)
def expand_idx_mapping(
    idx_mapping: Tensor, total_num_logits: int, cu_num_logits: Tensor, max_expand_len: int
) -> tuple[Tensor, Tensor]:
    request, step = spread(cu_num_logits, total_num_logits)
    return idx_mapping[request], step.int()


@expand_idx_mapping.tried_on
def _(w: SampleState) -> tuple[Any, ...]:
    return w.slots, w.rows, w.cu_logits, K + 1


@fallback_for("input_batch.get_num_sampled_and_rejected", fused_on_ascend=True)
def get_num_sampled_and_rejected(
    num_sampled: Tensor,
    seq_lens: Tensor,
    cu_num_logits: Tensor,
    idx_mapping: Tensor,
    prefill_len: Tensor,
) -> tuple[Tensor, Tensor]:
    past_prefill = seq_lens[: len(idx_mapping)] >= prefill_len[idx_mapping]
    num_sampled *= past_prefill
    return num_sampled, (cu_num_logits.diff() - num_sampled) * past_prefill


@get_num_sampled_and_rejected.tried_on
def _(w: SampleState) -> tuple[Any, ...]:
    return w.num_sampled.clamp(min=1), w.seq_lens, w.cu_logits, w.slots, w.prefill_len


@fallback_for("input_batch.post_update", fused_on_ascend=True)
def post_update(
    idx_mapping: Tensor,  # -1 for a request that has left
    num_computed_tokens: Tensor,
    last_sampled_tokens: Tensor,
    output_bin_counts: Tensor | None,
    sampled_tokens: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_start_loc: Tensor | None,
    all_token_ids: Tensor,
    total_len: Tensor,
    draft_tokens: Tensor | None = None,
    draft_tokens_out: Tensor | None = None,
) -> None:
    present, slots = idx_mapping >= 0, idx_mapping[:, None]
    if draft_tokens is not None and draft_tokens_out is not None:
        width = draft_tokens.shape[1]
        places = slots * width + count_to(width, slots)
        put_where(draft_tokens_out, places, draft_tokens, present[:, None].expand_as(places))

    counts = num_sampled * present
    steps = count_to(sampled_tokens.shape[1], slots)
    new = steps < counts[:, None]
    columns, capacity = total_len[slots] + steps, all_token_ids.shape[1]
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


@post_update.tried_on
def _(w: SampleState) -> tuple[Any, ...]:
    pipelined = bool(ints(2))  # on an earlier stage, requests may have left and drafts arrive
    slots = w.slots.masked_fill(ints(3, w.requests) == 0, -1) if pipelined else w.slots
    counts, starts = (None, None) if pipelined else (ints(3, SLOTS, VOCAB), w.starts)
    drafts = (ints(9, w.requests, K).long(), ints(9, SLOTS, K).long()) if pipelined else ()
    outcome = (ints(4, w.requests, K + 1).long(), w.num_sampled, w.num_rejected)
    return (
        slots,
        w.computed,
        w.last_sampled,
        counts,
        *outcome,
        starts,
        w.tokens,
        w.total_len,
        *drafts,
    )


@fallback_for("input_batch.post_update_num_computed_tokens", fused_on_ascend=True)
def post_update_num_computed_tokens(
    idx_mapping: Tensor, num_computed_tokens: Tensor, query_start_loc: Tensor
) -> None:
    num_computed_tokens.index_add_(0, idx_mapping, query_start_loc[: len(idx_mapping) + 1].diff())


@post_update_num_computed_tokens.tried_on
def _(w: SampleState) -> tuple[Any, ...]:
    return w.slots, w.computed, w.starts


@fallback_for("buffer_utils._apply_write_kernel")
def apply_write(
    grid: Any,
    output: Tensor,
    output_stride: int,
    rows: Tensor,
    columns: Tensor,
    contents: Tensor,
    ends: Tensor,
    group_ids: None,
    **constants: Any,
) -> None:
    write, offset = spread(torch.nn.functional.pad(ends, (1, 0)), len(contents))
    places = (rows.long() * output_stride + columns)[write] + offset
    output.view(-1).index_copy_(0, places, contents)


@apply_write.tried_by
def _(w: SampleState, kernel: Any) -> Any:
    output, sizes = ints(9, SLOTS, LENGTH), ints(9, w.requests, low=1)
    ends, columns = sizes.cumsum(0).int(), ints(30, w.requests)
    contents = ints(99, int(ends[-1]))
    kernel[w.requests, 1](
        output,
        LENGTH,
        w.slots.int(),
        columns,
        contents,
        ends,
        None,
        BLOCK_SIZE=16,
        MULTI_GROUP=False,
    )
    return output
