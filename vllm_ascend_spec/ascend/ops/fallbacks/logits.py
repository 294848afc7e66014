"""Stand-ins for the kernels that edit logits in place."""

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
    choice,
    ints,
)
from vllm_ascend_spec.ascend.ops.operators.top_k_top_p import keep_top_
from vllm_ascend_spec.speculation.tensors import (
    bit_masks,
    count_to,
    read,
    unpack_bits,
    with_padding,
)


def _tally(token_ids: Tensor, amounts: Tensor, vocab: int) -> Tensor:
    """[rows, vocab]: the amounts summed by token. An id with no amount may be out of range."""
    totals = amounts.new_zeros((len(token_ids), vocab))
    return totals.scatter_add_(1, token_ids.long().clamp(0, vocab - 1), amounts)


def _listed(token_ids: Tensor, counts: Tensor, vocab: int) -> Tensor:
    """[rows, vocab]: whether a token is among the first `counts` ids of its row."""
    return _tally(token_ids, (count_to(token_ids.shape[1], counts) < counts).int(), vocab) > 0


def history(
    places: Tensor,  # [rows, n]
    slots: Tensor,  # [rows]
    all_token_ids: Tensor,
    total_len: Tensor,
    input_ids: Tensor,
    steps: Tensor,
) -> Tensor:
    """Each row's tokens at `places`: the request's own, then the drafts before that row."""
    past_end = places - total_len[slots, None]
    first_draft = (count_to(len(slots), slots) - steps + 1)[:, None]
    drafts = input_ids[(first_draft + past_end).clamp(0, len(input_ids) - 1)]
    return torch.where(past_end >= 0, drafts, read(all_token_ids, slots[:, None], places))


@fallback_for("sample.gumbel.apply_temperature")
def apply_temperature(logits: Tensor, expanded_idx_mapping: Tensor, temperature: Tensor) -> None:
    scale = temperature[expanded_idx_mapping, None]
    logits /= torch.where(scale == 0, 1.0, scale)


@apply_temperature.tried_on
def _(w: SampleState) -> tuple[Any, ...]:
    return w.logits, w.row_slots, choice(0.0, 0.7, 1.0)


@fallback_for("sample.min_p.apply_min_p")
def apply_min_p(logits: Tensor, expanded_idx_mapping: Tensor, min_p: Tensor) -> None:
    floor = logits.amax(dim=-1, keepdim=True) + min_p[expanded_idx_mapping, None].log()
    logits.masked_fill_(logits < floor, -torch.inf)


@apply_min_p.tried_on
def _(w: SampleState) -> tuple[Any, ...]:
    return w.logits, w.row_slots, choice(0.0, 0.05, 1.0)


@fallback_for("sample.states.apply_top_k_top_p")
def apply_top_k_top_p(
    logits: Tensor, k: Tensor | None, p: Tensor | None, has_topp_only_rows: bool = True
) -> Tensor:
    if k is None and p is None:
        return logits
    rows, vocab = logits.shape
    k = logits.new_full((rows,), vocab, dtype=torch.int32) if k is None else k
    return keep_top_(logits, logits.new_ones(rows, dtype=torch.float32) if p is None else p, k)


@apply_top_k_top_p.tried_by
def _(w: SampleState, function: Any) -> Any:
    top_k = ints(VOCAB + 1, w.rows, low=1) if ints(3) else None
    return function(w.logits, top_k, torch.rand(w.rows) if ints(3) else None)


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
    widest = max(output_bin_counts.shape[1], all_token_ids.shape[1])
    for part in workspace.parts(len(expanded_idx_mapping), widest):
        slots = expanded_idx_mapping[part].long()
        tokens, places = all_token_ids[slots][:, :max_prefill_len], count_to(max_prefill_len, slots)
        in_output = (places >= prompt_len[slots, None]) & (places < prefill_len[slots, None])
        counts = _tally(tokens, in_output.int(), output_bin_counts.shape[1])
        output_bin_counts.index_copy_(0, slots, counts)
        in_prompt = _listed(tokens, prompt_len[slots, None], prompt_bin_mask.shape[1] * 32)
        bits = in_prompt.unflatten(1, (-1, 32)) * bit_masks(slots.device)
        prompt_bin_mask.index_copy_(0, slots, bits.sum(dim=-1).int())


@bincount.tried_on
def _(w: SampleState) -> tuple[Any, ...]:
    outputs = (ints(99, SLOTS, 3), ints(9, SLOTS, VOCAB))
    return w.slots, ints(34, SLOTS, LENGTH, low=28), w.prompt_len, w.prefill_len, *outputs, 14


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
    slots, (rows, vocab) = expanded_idx_mapping, logits.shape
    # A row also counts the drafts up to its own input.
    back = count_to(MAX_DRAFT_TOKENS, slots)
    drafts = token_ids[(count_to(rows, slots)[:, None] - back).clamp(min=0)]
    earlier = (back < expanded_local_pos[:, None]) & (drafts >= 0)
    counts = output_bin_counts[slots] + _tally(drafts, earlier.int(), vocab)
    seen = (counts > 0) | unpack_bits(prompt_bin_mask[slots], vocab)
    scale = torch.where(seen, repetition_penalty[slots, None], 1.0)
    logits *= torch.where(logits > 0, 1 / scale, scale)
    logits -= frequency_penalty[slots, None] * counts
    logits -= presence_penalty[slots, None] * (counts > 0)


@apply_penalties.tried_on
def _(w: SampleState) -> tuple[Any, ...]:
    penalties = (choice(1.0, 1.3), choice(0.0, -2.0, 0.5), choice(0.0, 0.4))
    seen = (ints(2**31 - 1, SLOTS, 3, low=-(2**31)), ints(3, SLOTS, VOCAB))
    return w.logits, w.row_slots, w.row_inputs, w.steps, *penalties, *seen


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
    slots, vocab = expanded_idx_mapping, logits.shape[1]
    num_allowed = num_allowed_token_ids[slots, None]
    allowed = _listed(allowed_token_ids[slots], num_allowed, vocab) | (num_allowed == 0)
    logits.masked_fill_(~allowed, -torch.inf)

    biased = count_to(logit_bias.shape[1], slots) < num_logit_bias[slots, None]
    logits += _tally(logit_bias_token_ids[slots], logit_bias[slots].where(biased, 0), vocab)

    too_short = (pos + 1 < min_lens[slots])[:, None]
    stops = _listed(stop_token_ids[slots], num_stop_token_ids[slots, None] * too_short, vocab)
    if check_all_masked_rows:  # a grammar may leave nothing but a stop token
        dead_end = logits.masked_fill(stops, -torch.inf).amax(dim=-1, keepdim=True) == -torch.inf
        stops &= ~(dead_end & (restore_when_all_masked[slots, None] != 0))
    logits.masked_fill_(stops, -torch.inf)


@apply_logit_bias.tried_on
def _(w: SampleState) -> tuple[Any, ...]:
    def distinct() -> Tensor:
        return torch.rand(SLOTS, 8).argsort(dim=1).int()

    allowed = (choice(0, 0, 1, 4).int(), distinct())
    bias = (ints(5, SLOTS), distinct(), torch.randn(SLOTS, 8))
    stops = (ints(LENGTH, SLOTS), ints(9, SLOTS), ints(2, SLOTS), distinct())
    return w.logits, w.row_slots, w.row_positions, *allowed, *bias, *stops, bool(ints(2))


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
    slots, steps = expanded_idx_mapping, expanded_local_pos
    spelled = bad_word_token_ids[slots]  # [rows, the tokens of all words]
    real = count_to(max_num_bad_words, slots) < num_bad_words[slots, None]  # [rows, words]
    ends = (
        bad_word_offsets[slots][:, 1 : max_num_bad_words + 1].long().where(real, spelled.shape[1])
    )
    index = count_to(spelled.shape[1], slots)
    word = _tally(ends, torch.ones_like(real, dtype=torch.float32), len(index) + 1)
    word = word[:, :-1].cumsum(dim=1).long()  # each token's: how many have ended before it
    # Each token but a word's last must stand that far before the end of the output.
    distance = ends.gather(1, word.clamp(max=max_num_bad_words - 1)) - 1 - index
    places = (total_len[slots] + steps)[:, None] - distance
    found = history(places, slots, all_token_ids, total_len, input_ids, steps)
    misses = (distance > 0) & ((found != spelled) | (places < prompt_len[slots, None]))
    completes = real & (_tally(word, misses.int(), max_num_bad_words) == 0)
    last_tokens = spelled.gather(1, (ends - 1).clamp(min=0))
    logits.masked_fill_(_tally(last_tokens, completes.int(), logits.shape[1]) > 0, -torch.inf)


@apply_bad_words.tried_on
def _(w: SampleState) -> tuple[Any, ...]:
    offsets = torch.nn.functional.pad(ints(4, SLOTS, 5, low=1).cumsum(1), (1, 0)).int()
    words = (ints(4, SLOTS, 20), offsets, ints(5, SLOTS))
    return (
        w.logits,
        w.row_slots,
        *words,
        w.tokens,
        w.prompt_len,
        w.total_len,
        w.row_inputs,
        w.steps,
        4,
    )


def _last_start_of(marker: Tensor, tokens: Tensor, lengths: Tensor) -> Tensor:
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
    cached_last_start: Tensor,  # unused, like the next two: the whole history is searched
    cached_last_end: Tensor,
    cached_scan_pos: Tensor,
    reasoning_start_token_ids: Tensor,
    natural_reasoning_end_token_ids: Tensor,
    reasoning_end_token_ids: Tensor,
) -> None:
    slots, steps, closing = expanded_idx_mapping, expanded_local_pos, reasoning_end_token_ids
    places = count_to(all_token_ids.shape[1], slots).expand(len(slots), -1)
    tokens = history(places, slots, all_token_ids, total_len, input_ids, steps)
    lengths, budget = total_len[slots] + steps, thinking_token_budget[slots]
    opened = _last_start_of(reasoning_start_token_ids, tokens, lengths)
    thinking = opened > _last_start_of(natural_reasoning_end_token_ids, tokens, lengths)
    spent = (budget >= 0) & (lengths - opened - len(reasoning_start_token_ids) >= budget)
    written = torch.zeros_like(slots)  # how much of the closing marker is already there
    for size in range(1, len(closing)):
        ends_so = _last_start_of(closing[:size], tokens, lengths) == lengths - size
        written = torch.where(ends_so & (lengths >= size), size, written)
    forced = closing[written].long()[:, None]
    logits.scatter_(
        1, forced, logits.gather(1, forced).masked_fill((thinking & spent)[:, None], 1e9)
    )


@apply_thinking_budget.tried_by
def _(w: SampleState, function: Any) -> Any:
    caches = (ints(1, SLOTS) - 1, ints(1, SLOTS) - 1, ints(1, SLOTS))
    markers = (torch.tensor(m, dtype=torch.int32) for m in ([1], [2, 3], [0, 2, 3]))
    history = (w.tokens, w.total_len, w.row_inputs, w.steps)
    function(w.logits, w.slots, w.row_slots, ints(4, SLOTS, low=-1), *history, *caches, *markers)
    return w.logits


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
    request, step = mask_places.long() // MASK_STRIDE, mask_places.long() % MASK_STRIDE
    # A mask past its request's last row repeats that row's, so both write the same values.
    excess = (step + 1 - cu_num_logits.diff()[request]).clamp(min=0)
    rows = (cu_num_logits[request] + step - excess).long()
    masks = count_to(len(rows), rows) - excess
    for part in workspace.parts(len(rows), vocab_size):
        allowed = unpack_bits(bitmask[masks[part]], vocab_size)
        masked = with_padding(logits)[rows[part]]
        masked[:, :vocab_size].masked_fill_(~allowed, -torch.inf)
        with_padding(logits).index_copy_(0, rows[part], masked)


@apply_grammar_bitmask.tried_by
def _(w: SampleState, kernel: Any) -> Any:
    requests = torch.randperm(w.requests)[: max(1, w.requests // 2)]
    places = (requests[:, None] * (K + 1) + torch.arange(K + 1)).flatten().int()
    masks = ints(2**31 - 1, len(places), 3, low=-(2**31))
    kernel[len(places), 1](w.logits, VOCAB, places, w.cu_logits, masks, 3, VOCAB, MASK_STRIDE=K + 1)
    return w.logits
