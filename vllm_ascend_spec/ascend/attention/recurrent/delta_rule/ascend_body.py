"""The gated delta rule in Triton, for Ascend. One launch reads and writes each state once."""

from typing import TypeAlias

import triton
import triton.language as tl
from torch import Tensor

from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.attention.recurrent.delta_rule.batch import Batch, key_heads
from vllm_ascend_spec.ascend.limits import STATE_STRIP

T: TypeAlias = tl.tensor


@triton.jit
def _take_in(
    state: T, row: T, key_at: T, value_at: T, decay_at: T, heads: T,
    KEY: tl.constexpr, STRIP: tl.constexpr,
) -> T:  # fmt: skip
    """Returns a strip of a state, [KEY, STRIP], after one row has updated it."""
    key = tl.load(row + key_at + tl.arange(0, KEY))[:, None]
    value = tl.load(row + value_at + tl.arange(0, STRIP))
    state *= tl.exp(tl.load(row + decay_at) + tl.zeros([STRIP], tl.float32))[None, :]
    change = (value - tl.sum(key * state, axis=0)) * tl.load(row + decay_at + heads)
    return state + key * change[None, :]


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
            for back in range(pending):
                row = recent + (slot * ring + (settled + back) % ring) * width
                state = _take_in(state, row, key_at, value_at, decay_at, heads, KEY, STRIP)
            for step in range(size):
                token = (start + step).to(tl.int64)
                row = rows + token * width
                state = _take_in(state, row, key_at, value_at, decay_at, heads, KEY, STRIP)
                query = tl.load(row + query_at + tl.arange(0, KEY))[:, None]
                output_row = output + ((token * heads + head) * VALUE + column)
                tl.store(output_row + tl.arange(0, STRIP), tl.sum(query * state, axis=0))
                # The rows after this one may be draft tokens, so they stay out of the stored state.
                if step == sure - 1:
                    tl.store(stored + cells, state)


def delta_rule(
    rows: Tensor, recent: Tensor, states: Tensor, batch: Batch, cores: int | None = None
) -> Tensor:
    _, heads, key_size, value_size = states.shape
    requests = len(batch.spans)
    output = rows.new_zeros(len(rows), heads, value_size)
    # A vector instruction takes 64 floats, so the strip is that wide where the value size allows.
    strip = STATE_STRIP if value_size % (2 * STATE_STRIP) else 2 * STATE_STRIP
    cores = min(cores or runtime.current().compute_units(), requests * heads * value_size // strip)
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
        STRIP=strip,
    )
    return output
