"""The gated delta rule in Triton, row by row. One launch reads and writes each state once."""

from typing import TypeAlias

import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.attention.recurrent.delta_rule.batch import Batch, key_heads
from vllm_ascend_spec.ascend.limits import STATE_STRIP

T: TypeAlias = tl.tensor


@triton.jit
def _load_row(
    row: T, key_at: T, value_at: T, decay_at: T, heads: T, KEY: tl.constexpr, STRIP: tl.constexpr
) -> tuple[T, T, T, T]:
    """Returns one head's key, a strip of its value, its decay and its strength."""
    key = tl.load(row + key_at + tl.arange(0, KEY))
    value = tl.load(row + value_at + tl.arange(0, STRIP))
    return key, value, tl.load(row + decay_at), tl.load(row + decay_at + heads)


@triton.jit(do_not_specialize=["requests", "width", "ring", "groups", "heads"])
def advance_states(
    rows: T, recent: T, states: T, spans: T, output: T, requests: T, width: T, ring: T, groups: T,
    heads: T, KEY: tl.constexpr, VALUE: tl.constexpr, STRIP: tl.constexpr,
) -> None:  # fmt: skip
    """Runs each request's pending rows and then its new rows through its states.

    A task is one strip of one state's columns, which stays on the chip through all the rows.
    `groups` is the number of key heads, and `heads` the number of value heads.
    """
    strips: tl.constexpr = VALUE // STRIP
    for task in range(tl.program_id(0), requests * heads * strips, tl.num_programs(0)):
        span, head = spans + task // strips // heads * 6, task // strips % heads
        # These are the six columns of `Span`, in batch.py.
        slot, start, size = tl.load(span).to(tl.int64), tl.load(span + 1), tl.load(span + 2)
        sure, settled, pending = tl.load(span + 3), tl.load(span + 4), tl.load(span + 5)
        column, query_at = task % strips * STRIP, head // (heads // groups) * KEY
        key_at, value_at = groups * KEY + query_at, 2 * groups * KEY + head * VALUE + column
        decay_at = 2 * groups * KEY + heads * VALUE + head
        cells = tl.arange(0, KEY)[:, None] * VALUE + tl.arange(0, STRIP)[None, :]
        stored = states + ((slot * heads + head) * KEY * VALUE + column)
        if size > 0:
            state = tl.zeros([KEY, STRIP], tl.float32)
            if settled > 0:
                state = tl.load(stored + cells)
            # One loop serves both kinds of row, as a second would need on-chip buffers of its own.
            for step in range(-pending, size):
                token = (start + step).to(tl.int64)
                if step < 0:
                    key, value, decay, strength = _load_row(
                        recent + (slot * ring + (settled + pending + step) % ring) * width,
                        key_at, value_at, decay_at, heads, KEY, STRIP,
                    )  # fmt: skip
                else:
                    key, value, decay, strength = _load_row(
                        rows + token * width, key_at, value_at, decay_at, heads, KEY, STRIP
                    )
                state *= tl.exp(decay + tl.zeros([STRIP], tl.float32))[None, :]
                change = (value - tl.sum(key[:, None] * state, axis=0)) * strength
                state += key[:, None] * change[None, :]
                if step >= 0:
                    query = tl.load(rows + token * width + query_at + tl.arange(0, KEY))[:, None]
                    output_row = output + ((token * heads + head) * VALUE + column)
                    tl.store(output_row + tl.arange(0, STRIP), tl.sum(query * state, axis=0))
                # The rows after this one may be draft tokens, so they stay out of the stored state.
                if step == sure - 1:
                    tl.store(stored + cells, state)


def delta_rule(rows: Tensor, recent: Tensor, states: Tensor, batch: Batch) -> Tensor:
    _, heads, key_size, value_size = states.shape
    requests = len(batch.spans)
    output = rows.new_zeros(len(rows), heads, value_size)
    cores = min(runtime.current().compute_units(), requests * heads * value_size // STATE_STRIP)
    advance_states[(cores,)](
        rows,
        recent,
        states,
        batch.spans,
        output,
        requests=requests,
        width=rows.shape[1],
        ring=recent.shape[1],
        groups=key_heads(rows, states),
        heads=heads,
        KEY=key_size,
        VALUE=value_size,
        STRIP=STATE_STRIP,
    )
    return output
