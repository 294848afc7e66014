"""A random but consistent step, and from it a call of each kernel that has a stand-in."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.gpu.input_batch import InputBuffers

SLOTS, K, LENGTH, VOCAB, TOKENS = 6, 3, 48, 70, 64
# A stand-in's name -> run(world, function), which returns what two functions must agree on.
CASES: dict[str, Callable[["World", Any], Any]] = {}


def ints(high: int, *shape: int, low: int = 0, dtype: torch.dtype = torch.int32) -> Tensor:
    return torch.randint(low, high, shape, dtype=dtype)


def choice(*values: float) -> Tensor:
    return torch.tensor(values)[torch.randint(len(values), (SLOTS,))]


class World:
    """Requests in the middle of a prefill, at its end, and decoding with 0 to K drafts."""

    def __init__(self, seed: int) -> None:
        torch.manual_seed(seed)
        self.requests = n = int(ints(SLOTS + 1, low=1))
        self.slots = torch.randperm(SLOTS)[:n]
        self.tokens = ints(4, SLOTS, LENGTH)  # few kinds, so that patterns repeat
        self.prefill_len = ints(14, SLOTS, low=4)
        self.prompt_len = self.prefill_len - ints(3, SLOTS)
        decoding = ints(3, SLOTS) > 0
        self.computed = torch.where(decoding, self.prefill_len + ints(20, SLOTS), ints(3, SLOTS))
        self.total_len = torch.where(decoding, self.computed + 1, self.prefill_len)
        drafts = (ints(K + 1, SLOTS) * decoding)[self.slots]
        chunk = (self.prefill_len - self.computed - ints(2, SLOTS))[self.slots]
        lens = torch.where(decoding[self.slots], drafts + 1, chunk)
        self.starts = torch.nn.functional.pad(lens.cumsum(0), (1, 0)).int()
        self.cu_logits = torch.nn.functional.pad((drafts + 1).cumsum(0), (1, 0)).int()
        self.seq_lens = self.computed[self.slots] + lens
        self.num_tokens, self.rows = int(lens.sum()), int(self.cu_logits[-1])
        self.positions = torch.cat(
            [
                torch.arange(end - size, end)
                for end, size in torch.stack([self.seq_lens, lens], 1).tolist()
            ]
        )
        self.input_ids = ints(4, self.num_tokens)
        self.row_slots = self.slots.repeat_interleave(drafts + 1)
        self.steps = torch.cat([torch.arange(count + 1) for count in drafts.tolist()]).int()
        self.logits_indices = (self.starts[1:] - drafts - 1).repeat_interleave(drafts + 1)
        self.logits_indices = (self.logits_indices + self.steps).long()
        self.row_inputs = self.input_ids[self.logits_indices]
        self.row_positions = self.positions[self.logits_indices]
        self.logits = 3 * torch.randn(self.rows, VOCAB)
        samples = self.seq_lens >= self.prefill_len[self.slots]
        self.num_rejected = (ints(K + 1, n) % (drafts + 1)).int()
        self.num_sampled = ((drafts + 1 - self.num_rejected) * samples).int()
        self.last_sampled = ints(VOCAB, SLOTS, 1, dtype=torch.int64)

    def batch(self) -> SimpleNamespace:
        return SimpleNamespace(
            num_reqs=self.requests,
            num_tokens=self.num_tokens,
            idx_mapping=self.slots,
            input_ids=self.input_ids,
            positions=self.positions,
            seq_lens=self.seq_lens,
            query_start_loc=self.starts,
            query_start_loc_np=np.array(self.starts.tolist()),
        )

    def buffers(self) -> SimpleNamespace:
        buffers = SimpleNamespace(
            **vars(InputBuffers(SLOTS, TOKENS + 32, torch.get_default_device()))
        )
        buffers.seq_lens += 7
        buffers.positions += ints(LENGTH, len(buffers.positions))
        return buffers


def case(name: str) -> Callable[[Any], Any]:
    return lambda run: CASES.setdefault(name, run)


def arguments(name: str) -> Callable[[Any], None]:
    """Registers `make(world)`. The result and every argument must agree afterwards."""

    def register(make: Callable[[World], tuple[Any, ...]]) -> None:
        CASES[name] = lambda world, function: (function(*(args := make(world))), args)

    return register


@case("buffer_utils._apply_write_kernel")
def _(w: World, kernel: Any) -> Any:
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


@arguments("input_batch.prepare_prefill_inputs")
def _(w: World) -> tuple[Any, ...]:
    return (
        ints(9, TOKENS + 32),
        ints(9, 2, SLOTS),
        w.slots,
        w.starts,
        w.tokens,
        w.prefill_len,
        w.computed,
    )


@arguments("input_batch.prepare_pos_seq_lens")
def _(w: World) -> tuple[Any, ...]:
    return w.slots, w.starts, w.computed, ints(9, TOKENS + 32).long(), ints(9, SLOTS)


@arguments("input_batch.combine_sampled_and_draft_tokens")
def _(w: World) -> tuple[Any, ...]:
    drafts = ints(VOCAB, SLOTS, K, low=-1).long()
    lengths = (w.starts, w.seq_lens, w.prefill_len)
    return w.input_ids, w.slots, w.last_sampled, *lengths, drafts, w.cu_logits, w.rows


@arguments("input_batch.expand_idx_mapping")
def _(w: World) -> tuple[Any, ...]:
    return w.slots, w.rows, w.cu_logits, K + 1


@arguments("input_batch.get_num_sampled_and_rejected")
def _(w: World) -> tuple[Any, ...]:
    return w.num_sampled.clamp(min=1), w.seq_lens, w.cu_logits, w.slots, w.prefill_len


@arguments("input_batch.post_update")
def _(w: World) -> tuple[Any, ...]:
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


@arguments("input_batch.post_update_num_computed_tokens")
def _(w: World) -> tuple[Any, ...]:
    return w.slots, w.computed, w.starts


@arguments("metrics.logits.get_num_nans")
def _(w: World) -> tuple[Any, ...]:
    return (w.logits.masked_fill(w.logits > 4, torch.nan),)


@arguments("sample.bad_words.apply_bad_words")
def _(w: World) -> tuple[Any, ...]:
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


@arguments("sample.greedy_argmax.greedy_argmax")
def _(w: World) -> tuple[Any, ...]:
    return (w.logits.round().masked_fill(w.logits > 6, torch.nan).repeat(1, 64),)


@arguments("sample.gumbel.apply_temperature")
def _(w: World) -> tuple[Any, ...]:
    return w.logits, w.row_slots, choice(0.0, 0.7, 1.0)


@case("sample.gumbel.gumbel_sample")
def _(w: World, function: Any) -> Any:
    slots = torch.nn.functional.pad(w.slots, (0, 2), value=-1)
    cache = torch.zeros(SLOTS, K, VOCAB) if ints(2) else None
    given = (
        choice(0.0, 0.7, 1.0),
        ints(2**62, SLOTS, dtype=torch.int64),
        ints(99, len(slots)).long(),
    )
    tokens = function(
        *(torch.randn(len(slots), VOCAB), slots, *given, bool(ints(2)), bool(ints(2))),
        logits_cache=cache,
        logits_cache_col=None if cache is None else ints(K).long(),
    )
    return tokens, cache


@arguments("sample.logit_bias.apply_logit_bias")
def _(w: World) -> tuple[Any, ...]:
    def distinct() -> Tensor:
        return torch.rand(SLOTS, 8).argsort(dim=1).int()

    allowed = (choice(0, 0, 1, 4).int(), distinct())
    bias = (ints(5, SLOTS), distinct(), torch.randn(SLOTS, 8))
    stops = (ints(LENGTH, SLOTS), ints(9, SLOTS), ints(2, SLOTS), distinct())
    return w.logits, w.row_slots, w.row_positions, *allowed, *bias, *stops, bool(ints(2))


@arguments("sample.logprob.compute_token_logprobs")
def _(w: World) -> tuple[Any, ...]:
    return w.logits, ints(VOCAB, w.rows, 3).long()


@case("sample.logprob._fill_logprob_token_ids_kernel")
def _(w: World, kernel: Any) -> Any:
    ids, valid = torch.zeros(w.rows, 5).long(), torch.zeros(w.rows, 5).bool()
    chosen = (w.row_slots, ints(5, SLOTS), ints(VOCAB, SLOTS, 8), 8)
    kernel[(w.rows,)](
        *(ids, 5, valid, 5, ints(VOCAB, w.rows).long(), ints(VOCAB, w.rows, 3), 3, *chosen),
        NUM_TOPK=int(ints(4)),
        PADDED_COLS=4,
    )
    return ids, valid


@case("sample.logprob._ranks_kernel")
def _(w: World, kernel: Any) -> Any:
    ranks, tokens = torch.zeros(w.rows).long(), ints(VOCAB, w.rows).long()
    kernel[(w.rows,)](ranks, w.logits.round(), VOCAB, tokens, VOCAB, BLOCK_SIZE=128)
    return ranks


@arguments("sample.min_p.apply_min_p")
def _(w: World) -> tuple[Any, ...]:
    return w.logits, w.row_slots, choice(0.0, 0.05, 1.0)


@arguments("sample.penalties.apply_penalties")
def _(w: World) -> tuple[Any, ...]:
    penalties = (choice(1.0, 1.3), choice(0.0, -2.0, 0.5), choice(0.0, 0.4))
    seen = (ints(2**31 - 1, SLOTS, 3, low=-(2**31)), ints(3, SLOTS, VOCAB))
    return w.logits, w.row_slots, w.row_inputs, w.steps, *penalties, *seen


@arguments("sample.penalties.bincount")
def _(w: World) -> tuple[Any, ...]:
    outputs = (ints(99, SLOTS, 3), ints(9, SLOTS, VOCAB))
    return w.slots, ints(34, SLOTS, LENGTH, low=28), w.prompt_len, w.prefill_len, *outputs, 14


@arguments("sample.prompt_logprob.get_prompt_logprobs_token_ids")
def _(w: World) -> tuple[Any, ...]:
    return w.num_tokens, w.starts, w.slots, w.computed, w.tokens


@case("sample.states.apply_top_k_top_p")
def _(w: World, function: Any) -> Any:
    top_k = ints(VOCAB + 1, w.rows, low=1) if ints(3) else None
    return function(w.logits, top_k, torch.rand(w.rows) if ints(3) else None)


@case("sample.thinking_budget.apply_thinking_budget")
def _(w: World, function: Any) -> Any:
    caches = (ints(1, SLOTS) - 1, ints(1, SLOTS) - 1, ints(1, SLOTS))
    markers = (torch.tensor(m, dtype=torch.int32) for m in ([1], [2, 3], [0, 2, 3]))
    history = (w.tokens, w.total_len, w.row_inputs, w.steps)
    function(w.logits, w.slots, w.row_slots, ints(4, SLOTS, low=-1), *history, *caches, *markers)
    return w.logits


@case("structured_outputs._apply_grammar_bitmask_kernel")
def _(w: World, kernel: Any) -> Any:
    requests = torch.randperm(w.requests)[: max(1, w.requests // 2)]
    places = (requests[:, None] * (K + 1) + torch.arange(K + 1)).flatten().int()
    masks = ints(2**31 - 1, len(places), 3, low=-(2**31))
    kernel[len(places), 1](w.logits, VOCAB, places, w.cu_logits, masks, 3, VOCAB, MASK_STRIDE=K + 1)
    return w.logits


@arguments("spec_decode.standalone_ar.speculator.prepare_prefill_inputs")
def _(w: World) -> tuple[Any, ...]:
    outputs = (ints(9, TOKENS + 32), ints(9, TOKENS + 32).long(), ints(9, SLOTS).long())
    return w.buffers(), w.batch(), w.last_sampled, w.num_rejected, *outputs, SLOTS, 36


@case("spec_decode.target_dependent_ar.speculator.prepare_prefill_inputs")
def _(w: World, function: Any) -> Any:
    buffers, last, step = w.buffers(), ints(9, SLOTS).long(), torch.tensor(2)
    outcome = (w.num_sampled, w.num_rejected, w.last_sampled, ints(9, 1, SLOTS))
    function(last, step, buffers, w.batch(), *outcome, SLOTS)
    # Rows of rejected drafts hold whatever they held.
    rows = [slice(w.starts[i], last[i] + 1) for i in range(w.requests)]
    kept = [(buffers.input_ids[own], buffers.positions[own]) for own in rows]
    return kept, last, step, buffers.seq_lens, buffers.query_start_loc


@case("spec_decode.target_dependent_ar.speculator._prepare_decode_inputs_kernel")
def _(w: World, kernel: Any) -> Any:
    b, sources, drafts = w.buffers(), ints(9, SLOTS).long(), ints(VOCAB, w.requests, K).long()
    kernel[(w.requests + 1,)](
        *(drafts[:, 0], K, w.seq_lens, w.num_rejected, b.input_ids, b.positions, sources),
        *(b.query_start_loc, b.seq_lens, 30, SLOTS),
        BLOCK_SIZE=1024,
        ADVANCE_DRAFT_POSITIONS=True,
    )
    return b, sources


@arguments("spec_decode.target_dependent_ar.speculator.update_draft_inputs")
def _(w: World) -> tuple[Any, ...]:
    given = (ints(VOCAB, w.requests).long(), ints(K - 1).long(), torch.randn(w.requests, 8))
    outputs = (ints(9, SLOTS, K).long(), torch.randn(SLOTS, 8), w.buffers(), ints(9, SLOTS).long())
    return *given, *outputs, w.requests, torch.tensor(30, dtype=torch.int32), K
