"""Torch fallbacks for the kernels that edit logits in place."""

from typing import Any

import torch
from torch import Tensor

from vllm_ascend_spec.ascend.limits import MAX_DRAFT_TOKENS
from vllm_ascend_spec.ascend.ops import workspace
from vllm_ascend_spec.ascend.ops.fallbacks.fallback import fallback_for
from vllm_ascend_spec.ascend.ops.fallbacks.sample_state import (
    LENGTH,
    SLOTS,
    VOCAB,
    K,
    SampleState,
    ints,
    per_slot,
)
from vllm_ascend_spec.ascend.ops.operators.top_k_top_p import keep_top_
from vllm_ascend_spec.ascend.ops.token_masks import NO_MASK, mask_rows_
from vllm_ascend_spec.speculation.tensors import bit_masks, count_to, put_where, read, unpack_bits


def _tally(token_ids: Tensor, amounts: Tensor, vocab: int) -> Tensor:
    """Sums the amounts by token id into [rows, vocab]. An id with amount 0 may be out of range."""
    totals = amounts.new_zeros((len(token_ids), vocab))
    return totals.scatter_add_(1, token_ids.long().clamp(0, vocab - 1), amounts)


def _listed(token_ids: Tensor, counts: Tensor, vocab: int) -> Tensor:
    """Returns [rows, vocab]: whether each token is among the first `counts` ids of its row."""
    return _tally(token_ids, (count_to(token_ids.shape[1], counts) < counts).int(), vocab) > 0


def _columns(token_ids: Tensor, counts: Tensor, vocab: int) -> Tensor:
    """Returns each row's first `counts` ids as indices, and its first id in place of the rest."""
    is_listed = count_to(token_ids.shape[1], counts) < counts
    return token_ids.where(is_listed, token_ids[:, :1]).long().clamp(0, vocab - 1)


def _history_at(
    places: Tensor,  # [rows, n]
    slots: Tensor,  # [rows]
    all_token_ids: Tensor,  # [slots, max_model_len]
    total_len: Tensor,  # [slots]
    input_ids: Tensor,  # [rows]; each row's input token
    steps: Tensor,  # [rows]; each row's index within its request
) -> Tensor:
    """Returns each row's tokens at `places`. The draft tokens continue the request's history."""
    past_end = places - total_len[slots, None]
    first_draft = (count_to(len(slots), slots) - steps + 1)[:, None]
    drafts = input_ids[(first_draft + past_end).clamp(0, len(input_ids) - 1)]
    return torch.where(past_end >= 0, drafts, read(all_token_ids, slots[:, None], places))


@fallback_for("sample.gumbel.apply_temperature")
def apply_temperature(logits: Tensor, expanded_idx_mapping: Tensor, temperature: Tensor) -> None:
    scale = temperature[expanded_idx_mapping, None]
    logits /= torch.where(scale == 0, 1.0, scale)


@apply_temperature.sample_inputs
def _(state: SampleState) -> tuple[Any, ...]:
    return state.logits, state.row_slots, per_slot(0.0, 0.7, 1.0)


@fallback_for("sample.min_p.apply_min_p")
def apply_min_p(logits: Tensor, expanded_idx_mapping: Tensor, min_p: Tensor) -> None:
    floor = logits.amax(dim=-1, keepdim=True) + min_p[expanded_idx_mapping, None].log()
    logits.masked_fill_(logits < floor, -torch.inf)


@apply_min_p.sample_inputs
def _(state: SampleState) -> tuple[Any, ...]:
    return state.logits, state.row_slots, per_slot(0.0, 0.05, 1.0)


@fallback_for("sample.states.apply_top_k_top_p")
def apply_top_k_top_p(
    logits: Tensor, k: Tensor | None, p: Tensor | None, has_topp_only_rows: bool = True
) -> Tensor:
    if k is None and p is None:
        return logits
    rows, vocab = logits.shape
    k = logits.new_full((rows,), vocab, dtype=torch.int32) if k is None else k
    return keep_top_(logits, logits.new_ones(rows, dtype=torch.float32) if p is None else p, k)


@apply_top_k_top_p.sample_run
def _(state: SampleState, function: Any) -> Any:
    top_k = ints(VOCAB + 1, state.rows, low=1) if ints(3) else None
    return function(state.logits, top_k, torch.rand(state.rows) if ints(3) else None)


@fallback_for("sample.penalties.bincount")
def bincount(
    expanded_idx_mapping: Tensor,
    all_token_ids: Tensor,
    prompt_len: Tensor,
    prefill_len: Tensor,
    prompt_bin_mask: Tensor,
    output_bin_counts: Tensor,
    max_prefill_len: int,
) -> None:
    """Builds each slot's penalty state: a bitmask of prompt tokens, and output token counts."""
    widest = max(output_bin_counts.shape[1], all_token_ids.shape[1])
    for part in workspace.parts(len(expanded_idx_mapping), widest):
        slots = expanded_idx_mapping[part].long()
        tokens = all_token_ids[slots][:, :max_prefill_len]
        places = count_to(max_prefill_len, slots)
        in_output = (places >= prompt_len[slots, None]) & (places < prefill_len[slots, None])
        counts = _tally(tokens, in_output.int(), output_bin_counts.shape[1])
        output_bin_counts.index_copy_(0, slots, counts)
        in_prompt = _listed(tokens, prompt_len[slots, None], prompt_bin_mask.shape[1] * 32)
        bits = in_prompt.unflatten(1, (-1, 32)) * bit_masks(slots.device)
        prompt_bin_mask.index_copy_(0, slots, bits.sum(dim=-1).int())


@bincount.sample_inputs
def _(state: SampleState) -> tuple[Any, ...]:
    prompt_bin_mask = ints(99, SLOTS, 3)
    output_bin_counts = ints(9, SLOTS, VOCAB)
    return (
        state.slots,
        ints(34, SLOTS, LENGTH, low=28),  # all_token_ids, which straddle two words of the bitmask
        state.prompt_len,
        state.prefill_len,
        prompt_bin_mask,
        output_bin_counts,
        14,  # max_prefill_len
    )


@fallback_for("sample.penalties.apply_penalties")
def apply_penalties(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    token_ids: Tensor,
    expanded_local_pos: Tensor,
    repetition_penalty: Tensor,
    frequency_penalty: Tensor,
    presence_penalty: Tensor,
    prompt_bin_mask: Tensor,
    output_bin_counts: Tensor,
) -> None:
    slots = expanded_idx_mapping
    rows, vocab = logits.shape
    # A row also counts the draft tokens of its request, up to and including its own input.
    back = count_to(MAX_DRAFT_TOKENS, slots)
    drafts = token_ids[(count_to(rows, slots)[:, None] - back).clamp(min=0)]
    earlier = (back < expanded_local_pos[:, None]) & (drafts >= 0)
    counts = output_bin_counts[slots]
    counts.scatter_add_(1, drafts.long().clamp(0, vocab - 1), earlier.int())
    in_output = counts > 0
    seen = in_output | unpack_bits(prompt_bin_mask[slots], vocab)
    scale = repetition_penalty[slots, None]
    logits *= torch.where(logits > 0, 1 / scale, scale).where(seen, 1.0)
    logits -= frequency_penalty[slots, None] * counts
    logits -= presence_penalty[slots, None] * in_output


@apply_penalties.sample_inputs
def _(state: SampleState) -> tuple[Any, ...]:
    return (
        state.logits,
        state.row_slots,
        state.row_inputs,
        state.steps,
        per_slot(1.0, 1.3),  # repetition_penalty
        per_slot(0.0, -2.0, 0.5),  # frequency_penalty
        per_slot(0.0, 0.4),  # presence_penalty
        ints(2**31 - 1, SLOTS, 3, low=-(2**31)),  # prompt_bin_mask
        ints(3, SLOTS, VOCAB),  # output_bin_counts
    )


@fallback_for("sample.logit_bias.apply_logit_bias")
def apply_logit_bias(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    pos: Tensor,
    num_allowed_token_ids: Tensor,
    allowed_token_ids: Tensor,
    num_logit_bias: Tensor,
    logit_bias_token_ids: Tensor,
    logit_bias: Tensor,
    min_lens: Tensor,
    num_stop_token_ids: Tensor,
    restore_when_all_masked: Tensor,
    stop_token_ids: Tensor,
    check_all_masked_rows: bool = False,
) -> None:
    """Applies `allowed_token_ids`, `logit_bias` and `min_tokens`, in that order.

    It reads and writes the listed tokens' logits, and makes no temporary as wide as the vocabulary.
    """
    slots = expanded_idx_mapping
    vocab = logits.shape[1]
    num_allowed = num_allowed_token_ids[slots, None]
    allowed = _columns(allowed_token_ids[slots], num_allowed, vocab)
    kept = logits.gather(1, allowed)
    logits.masked_fill_(num_allowed > 0, -torch.inf).scatter_(1, allowed, kept)

    is_biased = count_to(logit_bias.shape[1], slots) < num_logit_bias[slots, None]
    biased = logit_bias_token_ids[slots].long().clamp(0, vocab - 1)
    logits.scatter_add_(1, biased, logit_bias[slots].where(is_biased, 0))

    num_stops = num_stop_token_ids[slots, None] * (pos + 1 < min_lens[slots])[:, None]
    stops = _columns(stop_token_ids[slots], num_stops, vocab)
    before = logits.gather(1, stops)
    after = before.masked_fill(num_stops > 0, -torch.inf)
    logits.scatter_(1, stops, after)
    if check_all_masked_rows:
        # A grammar may allow nothing but a stop token, which must then stay available.
        dead_end = logits.amax(dim=-1, keepdim=True) == -torch.inf
        restores = dead_end & (restore_when_all_masked[slots, None] != 0)
        logits.scatter_(1, stops, before.where(restores, after))


@apply_logit_bias.sample_inputs
def _(state: SampleState) -> tuple[Any, ...]:
    def distinct_ids() -> Tensor:
        return torch.rand(SLOTS, 8).argsort(dim=1).int()

    return (
        state.logits,
        state.row_slots,
        state.row_positions,
        per_slot(0, 0, 1, 4).int(),  # num_allowed_token_ids
        distinct_ids(),  # allowed_token_ids
        ints(5, SLOTS),  # num_logit_bias
        distinct_ids(),  # logit_bias_token_ids
        torch.randn(SLOTS, 8),  # logit_bias
        ints(LENGTH, SLOTS),  # min_lens
        ints(9, SLOTS),  # num_stop_token_ids
        ints(2, SLOTS),  # restore_when_all_masked
        distinct_ids(),  # stop_token_ids
        bool(ints(2)),  # check_all_masked_rows
    )


@fallback_for("sample.bad_words.apply_bad_words")
def apply_bad_words(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    bad_word_token_ids: Tensor,
    bad_word_offsets: Tensor,
    num_bad_words: Tensor,
    all_token_ids: Tensor,
    prompt_len: Tensor,
    total_len: Tensor,
    input_ids: Tensor,
    expanded_local_pos: Tensor,
    max_num_bad_words: int,
) -> None:
    """Masks the last token of each bad word whose other tokens end the row's output."""
    slots = expanded_idx_mapping
    steps = expanded_local_pos
    word_tokens = bad_word_token_ids[slots]  # [rows, the tokens of all words]
    is_word = count_to(max_num_bad_words, slots) < num_bad_words[slots, None]  # [rows, words]
    ends = (
        bad_word_offsets[slots][:, 1 : max_num_bad_words + 1]
        .long()
        .where(is_word, word_tokens.shape[1])
    )
    index = count_to(word_tokens.shape[1], slots)
    # The word that a token belongs to is the number of words that end before it.
    word = _tally(ends, torch.ones_like(is_word, dtype=torch.float32), len(index) + 1)
    word = word[:, :-1].cumsum(dim=1).long()
    # A token that stands `distance` before its word's last must be that far back in the output.
    distance = ends.gather(1, word.clamp(max=max_num_bad_words - 1)) - 1 - index
    places = (total_len[slots] + steps)[:, None] - distance
    found = _history_at(places, slots, all_token_ids, total_len, input_ids, steps)
    misses = (distance > 0) & ((found != word_tokens) | (places < prompt_len[slots, None]))
    completes = is_word & (_tally(word, misses.int(), max_num_bad_words) == 0)
    last_tokens = word_tokens.gather(1, (ends - 1).clamp(min=0))
    logits.masked_fill_(_tally(last_tokens, completes.int(), logits.shape[1]) > 0, -torch.inf)


@apply_bad_words.sample_inputs
def _(state: SampleState) -> tuple[Any, ...]:
    offsets = torch.nn.functional.pad(ints(4, SLOTS, 5, low=1).cumsum(1), (1, 0)).int()
    return (
        state.logits,
        state.row_slots,
        ints(4, SLOTS, 20),  # bad_word_token_ids
        offsets,
        ints(5, SLOTS),  # num_bad_words
        state.tokens,
        state.prompt_len,
        state.total_len,
        state.row_inputs,
        state.steps,
        4,  # max_num_bad_words
    )


def _last_start_of(marker: Tensor, tokens: Tensor, lengths: Tensor) -> Tensor:
    """Returns where `marker` last starts within each row's first `lengths` tokens, or -1."""
    starts = count_to(tokens.shape[1] - len(marker) + 1, tokens)
    found = (tokens.unfold(1, len(marker), 1) == marker).all(dim=-1)
    return torch.where(found & (starts + len(marker) <= lengths[:, None]), starts, -1).amax(dim=1)


@fallback_for("sample.thinking_budget.apply_thinking_budget")
def apply_thinking_budget(
    logits: Tensor,
    req_ids: Tensor,
    expanded_idx_mapping: Tensor,
    thinking_token_budget: Tensor,
    all_token_ids: Tensor,
    total_len: Tensor,
    input_ids: Tensor,
    expanded_local_pos: Tensor,
    cached_last_start: Tensor,  # the three caches are unused, since the whole history is searched
    cached_last_end: Tensor,
    cached_scan_pos: Tensor,
    reasoning_start_token_ids: Tensor,
    natural_reasoning_end_token_ids: Tensor,
    reasoning_end_token_ids: Tensor,
) -> None:
    """Forces the next token of the closing marker in rows that have spent their thinking budget."""
    slots = expanded_idx_mapping
    steps = expanded_local_pos
    closing = reasoning_end_token_ids
    places = count_to(all_token_ids.shape[1], slots).expand(len(slots), -1)
    tokens = _history_at(places, slots, all_token_ids, total_len, input_ids, steps)
    lengths = total_len[slots] + steps
    budget = thinking_token_budget[slots]
    opened = _last_start_of(reasoning_start_token_ids, tokens, lengths)
    thinking = opened > _last_start_of(natural_reasoning_end_token_ids, tokens, lengths)
    spent = (budget >= 0) & (lengths - opened - len(reasoning_start_token_ids) >= budget)
    written = torch.zeros_like(slots)  # how much of the closing marker is already there
    for size in range(1, len(closing)):
        ends_with_prefix = _last_start_of(closing[:size], tokens, lengths) == lengths - size
        written = torch.where(ends_with_prefix & (lengths >= size), size, written)
    forced = closing[written].long()[:, None]
    logits.scatter_(
        1, forced, logits.gather(1, forced).masked_fill((thinking & spent)[:, None], 1e9)
    )


@apply_thinking_budget.sample_run
def _(state: SampleState, function: Any) -> Any:
    empty_caches = (ints(1, SLOTS) - 1, ints(1, SLOTS) - 1, ints(1, SLOTS))
    function(
        state.logits,
        state.slots,
        state.row_slots,
        ints(4, SLOTS, low=-1),  # thinking_token_budget
        state.tokens,
        state.total_len,
        state.row_inputs,
        state.steps,
        *empty_caches,
        torch.tensor([1], dtype=torch.int32),  # reasoning_start_token_ids
        torch.tensor([2, 3], dtype=torch.int32),  # natural_reasoning_end_token_ids
        torch.tensor([0, 2, 3], dtype=torch.int32),  # reasoning_end_token_ids
    )
    return state.logits


@fallback_for("structured_outputs._apply_grammar_bitmask_kernel")
def apply_grammar_bitmask(
    grid: Any,
    logits: Tensor,
    logits_stride: int,
    mask_places: Tensor,  # [masks]; request * MASK_STRIDE + step
    cu_num_logits: Tensor,
    bitmask: Tensor,
    bitmask_stride: int,
    vocab_size: int,
    MASK_STRIDE: int,
) -> None:
    request = mask_places.long() // MASK_STRIDE
    step = mask_places.long() % MASK_STRIDE
    # Each request has masks for the longest draft, and most steps have rows for only a few.
    has_row = step < cu_num_logits.diff()[request]
    mask_of_row = mask_places.new_full((len(logits),), NO_MASK)
    put_where(mask_of_row, cu_num_logits[request] + step, count_to(len(step), step), has_row)
    mask_rows_(logits, bitmask, mask_of_row)


@apply_grammar_bitmask.sample_run
def _(state: SampleState, kernel: Any) -> Any:
    requests = torch.randperm(state.requests)[: max(1, state.requests // 2)]
    places = (requests[:, None] * (K + 1) + torch.arange(K + 1)).flatten().int()
    masks = ints(2**31 - 1, len(places), 3, low=-(2**31))
    kernel[len(places), 1](
        state.logits,
        VOCAB,
        places,
        state.cu_logits,
        masks,
        masks.stride(0),
        VOCAB,
        MASK_STRIDE=K + 1,
    )
    return state.logits
