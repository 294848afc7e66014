"""The gated delta rule over a prompt, in Triton, as matrix products on Ascend's matrix cores.

It computes what `_advance` in torch_body.py does, in two launches. `solve_chunks` relates the rows
within each chunk, which needs no state, so all chunks run in parallel. `scan_chunks` then takes
each state through its chunks in order. Every product is in float32.
"""

from itertools import accumulate
from typing import TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor
from vllm.utils.math_utils import cdiv
from vllm.utils.torch_utils import async_tensor_h2d

from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.attention.recurrent.delta_rule.batch import Batch, key_heads
from vllm_ascend_spec.ascend.attention.recurrent.delta_rule.torch_body import chunk_masks
from vllm_ascend_spec.ascend.limits import STATE_STRIP

T: TypeAlias = tl.tensor
DOUBLINGS = tl.constexpr(6)
CHUNK = tl.constexpr(2**DOUBLINGS.value)  # rows
SQUARE = tl.constexpr(CHUNK.value**2)
# These are offsets into the stacked `Masks`.
IDENTITY, UP_TO, BEFORE, HALVES = (tl.constexpr(place * SQUARE.value) for place in range(4))
# These are offsets into the note that `solve_chunks` leaves for each chunk and head.
SOLUTION = tl.constexpr(0)  # [CHUNK, CHUNK]; turns the rows' errors into their changes of the state
ATTENTION = SQUARE  # [CHUNK, CHUNK]; how much of each row's change a query reads
SINCE_START = tl.constexpr(2 * SQUARE.value)  # [CHUNK]; the decay up to and with each row
UNTIL_END = tl.constexpr(SINCE_START.value + CHUNK.value)  # [CHUNK]; the decay after each row
NOTE = tl.constexpr(UNTIL_END.value + CHUNK.value)
_VARYING = ["count", "width", "groups", "heads"]


@triton.jit
def _load_chunk(first: T, width: T, size: T, COLUMNS: tl.constexpr) -> T:
    """Returns [CHUNK, COLUMNS]. Rows from `size` on are zeros, which leave a state as it is."""
    steps = tl.arange(0, CHUNK)[:, None]
    cells = steps * width + tl.arange(0, COLUMNS)[None, :]
    return tl.load(first + cells, mask=steps < size, other=0.0)


@triton.jit
def _product(left: T, right: T) -> T:
    return tl.dot(left, right, input_precision="ieee")


@triton.jit(do_not_specialize=[*_VARYING, "tokens"])
def solve_chunks(
    rows: T, gates: T, tokens: T, spans: T, chunks: T, masks: T, notes: T, count: T, width: T,
    groups: T, heads: T, KEY: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the note of each of `count` chunks, for each head.

    `gates` is [2 * heads, tokens]: the decays, and then the strengths. `masks` has those of
    `chunk_masks`. Transposing the former or making the latter would not fit the on-chip buffer.
    """
    steps = tl.arange(0, CHUNK)
    cells = steps[:, None] * CHUNK + steps[None, :]
    for task in range(tl.program_id(0), count * heads, tl.num_programs(0)):
        chunk, head = chunks + task // heads * 2, task % heads
        span, offset = spans + tl.load(chunk) * 6, tl.load(chunk + 1)
        size = tl.load(span + 2) - offset
        if size > 0:
            token = (tl.load(span + 1) + offset).to(tl.int64)
            row = rows + token * width
            note = notes + tl.cast(task, tl.int64) * NOTE
            query_at = head // (heads // groups) * KEY
            own_gates = gates + (head * tokens + token)
            decay = tl.load(own_gates + steps, mask=steps < size, other=0.0)
            strength = tl.load(own_gates + heads * tokens + steps, mask=steps < size, other=0.0)
            up_to = tl.load(masks + UP_TO + cells)
            decay_after = tl.load(masks + BEFORE + cells) * decay[:, None]
            tl.store(note + SINCE_START + steps, tl.exp(tl.sum(up_to * decay[None, :], axis=1)))
            tl.store(note + UNTIL_END + steps, tl.exp(tl.sum(decay_after, axis=0)))
            decay_between = tl.exp(_product(up_to, decay_after)) * up_to

            query = _load_chunk(row + query_at, width, size, KEY)
            key = _load_chunk(row + groups * KEY + query_at, width, size, KEY)
            tl.store(note + ATTENTION + cells, _product(query, tl.trans(key)) * decay_between)
            overlaps = _product(key, tl.trans(key)) * decay_between * strength[:, None]
            inverse = tl.load(masks + IDENTITY + cells) - overlaps * tl.load(masks + HALVES + cells)
            for doubling in range(1, DOUBLINGS):
                joins = overlaps * tl.load(masks + HALVES + doubling * SQUARE + cells)
                inverse -= _product(_product(inverse, joins), inverse)
            tl.store(note + SOLUTION + cells, inverse * strength[None, :])


@triton.jit(do_not_specialize=_VARYING)
def scan_chunks(
    rows: T, spans: T, prompts: T, notes: T, states: T, output: T, count: T, width: T, groups: T,
    heads: T, KEY: tl.constexpr, VALUE: tl.constexpr, STRIP: tl.constexpr,
) -> None:  # fmt: skip
    """Takes each strip of each of `count` prompts' states through the rows after the first.

    `prompts` is [count, 2]: a prompt's request, and the index of its first chunk.
    """
    strips: tl.constexpr = VALUE // STRIP
    steps = tl.arange(0, CHUNK)
    note_cells = steps[:, None] * CHUNK + steps[None, :]
    state_cells = tl.arange(0, KEY)[:, None] * VALUE + tl.arange(0, STRIP)[None, :]
    output_cells = steps[:, None] * (heads * VALUE) + tl.arange(0, STRIP)[None, :]
    for task in range(tl.program_id(0), count * heads * strips, tl.num_programs(0)):
        prompt, head = prompts + task // strips // heads * 2, task // strips % heads
        span, first_chunk = spans + tl.load(prompt) * 6, tl.load(prompt + 1)
        slot, start, size = tl.load(span).to(tl.int64), tl.load(span + 1), tl.load(span + 2)
        column, query_at = task % strips * STRIP, head // (heads // groups) * KEY
        stored = states + ((slot * heads + head) * KEY * VALUE + column)
        state = tl.load(stored + state_cells)
        for offset in range(1, size, CHUNK):
            token, left = (start + offset).to(tl.int64), size - offset
            row = rows + token * width
            note = notes + ((first_chunk + offset // CHUNK).to(tl.int64) * heads + head) * NOTE
            since_start = tl.load(note + SINCE_START + steps)[:, None]
            key = _load_chunk(row + groups * KEY + query_at, width, left, KEY)
            value = _load_chunk(row + 2 * groups * KEY + head * VALUE + column, width, left, STRIP)
            error = value - since_start * _product(key, state)
            change = _product(tl.load(note + SOLUTION + note_cells), error)
            query = _load_chunk(row + query_at, width, left, KEY)
            result = since_start * _product(query, state)
            result += _product(tl.load(note + ATTENTION + note_cells), change)
            first_output = output + ((token * heads + head) * VALUE + column)
            tl.store(first_output + output_cells, result, mask=steps[:, None] < left)
            change *= tl.load(note + UNTIL_END + steps)[:, None]
            state *= tl.load(note + SINCE_START + (CHUNK - 1))
            state += _product(tl.trans(key), change)
        tl.store(stored + state_cells, state)


def _stacked_masks(batch: Batch) -> Tensor:
    if "stacked masks" not in batch.shared:
        *others, halves = chunk_masks(CHUNK.value, batch.spans)
        batch.shared["stacked masks"] = torch.stack([*others, *halves])
    return batch.shared["stacked masks"]


def _prompts_and_first_chunks(batch: Batch) -> Tensor:
    if "first chunks" not in batch.shared:
        counts = (cdiv(rows - 1, CHUNK.value) for rows in batch.prompts.values())
        pairs = list(zip(batch.prompts, accumulate(counts, initial=0), strict=False))
        batch.shared["first chunks"] = async_tensor_h2d(pairs, batch.spans.device, torch.int32)
    return batch.shared["first chunks"]


def finish_prompts(rows: Tensor, states: Tensor, batch: Batch, output: Tensor) -> None:
    _, heads, key_size, value_size = states.shape
    chunks, prompts = batch.pieces(CHUNK.value, skipped=1), _prompts_and_first_chunks(batch)
    notes = rows.new_empty(len(chunks), heads, NOTE.value)
    cores = runtime.current().matrix_cores()
    sizes = {"width": rows.shape[1], "groups": key_heads(rows, states), "heads": heads}
    solve_chunks[(min(cores, len(chunks) * heads),)](
        rows,
        rows[:, -2 * heads :].T.contiguous(),
        len(rows),
        batch.spans,
        chunks,
        _stacked_masks(batch),
        notes,
        count=len(chunks),
        **sizes,
        KEY=key_size,
    )
    # Every task waits for the same chain of products, so fewer and wider strips are quicker.
    strip = STATE_STRIP if value_size % (2 * STATE_STRIP) else 2 * STATE_STRIP
    scan_chunks[(min(cores, len(prompts) * heads * value_size // strip),)](
        rows,
        batch.spans,
        prompts,
        notes,
        states,
        output,
        count=len(prompts),
        **sizes,
        KEY=key_size,
        VALUE=value_size,
        STRIP=strip,
    )
