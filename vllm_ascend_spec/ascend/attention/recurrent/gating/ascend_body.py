"""The convolution, norms and gates in Triton, for Ascend. torch_body.py defines them."""

from typing import TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor
from vllm.utils.math_utils import cdiv, next_power_of_2

from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.attention.recurrent.gating.weights import L2_EPSILON, GateWeights
from vllm_ascend_spec.ascend.attention.recurrent.state import LayerState, RecurrentStep

T: TypeAlias = tl.tensor
TILE = 1024  # the channels in the on-chip buffer at a time
PIECE = tl.constexpr(64)  # the most rows in one task. A decode has fewer.
EPSILON = tl.constexpr(L2_EPSILON)


@triton.jit
def _load(row: T, lanes: T, end: T) -> T:
    return tl.load(row + lanes, mask=lanes < end, other=0.0).to(tl.float32)


@triton.jit
def _silu(x: T) -> T:
    return x / (1.0 + tl.exp(-x))


@triton.jit
def _softplus(x: T) -> T:
    small = tl.exp(-tl.abs(x))
    # 1 + small would lose the digits of a slow decay, so there the logarithm uses its series.
    series = small * (1.0 - small * (0.5 - small * (1.0 / 3 - small * 0.25)))
    return tl.maximum(x, 0.0) + tl.where(small < 0.03, series, tl.log(1.0 + small))


@triton.jit
def _earlier_input(
    inputs: T, stride: T, own_ring: T, ring: T, position: T, offset: T, lanes: T, channels: T
) -> T:
    """Returns the input at `offset` from a request's first row, which is at `position`."""
    if offset >= 0:
        found = tl.load(
            inputs + offset.to(tl.int64) * stride + lanes, mask=lanes < channels, other=0.0
        )
    else:
        row = own_ring + (position + offset + ring) % ring * channels
        end = tl.where(position + offset >= 0, channels, 0)
        found = tl.load(row + lanes, mask=lanes < end, other=0.0)
    return found.to(tl.float32)


@triton.jit
def _normalized(x: T, first: T, groups: T, KEY: tl.constexpr, TILE: tl.constexpr) -> T:
    """Gives the queries and keys in a tile unit length, and then scales the queries."""
    by_head = tl.reshape(x, [TILE // KEY, KEY])
    head = (first // KEY + tl.arange(0, TILE // KEY)).to(tl.float32)
    factor = 1.0 / tl.sqrt(tl.sum(by_head * by_head, axis=1) + EPSILON)
    factor = tl.where(head < groups, factor * KEY**-0.5, tl.where(head < 2 * groups, factor, 1.0))
    return tl.reshape(by_head * factor[:, None], [TILE])


@triton.jit(do_not_specialize=["count", "ring", "groups", "heads", "gate_stride"])
def convolve_and_gate(
    mixed: T, stride: T, strengths: T, decays: T, gate_stride: T, rings: T, taps: T, rates: T,
    biases: T, max_strength: T, spans: T, pieces: T, rows: T, count: T, ring: T, groups: T,
    heads: T, channels: T, KEY: tl.constexpr, HEADS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the delta rule's rows for `count` pieces of the requests' rows.

    A piece has a task for each tile of the channels, and one more for its decays and strengths.
    """
    tiles, width = tl.cdiv(channels, TILE), channels + 2 * heads
    for task in range(tl.program_id(0), count * (tiles + 1), tl.num_programs(0)):
        piece, tile = pieces + task % count * 2, task // count
        span, begin = spans + tl.load(piece) * 6, tl.load(piece + 1)
        start, size = tl.load(span + 1).to(tl.int64), tl.load(span + 2)
        end = tl.minimum(begin + PIECE, size)
        if tile == tiles:
            each = tl.arange(0, HEADS)
            rate, bias = _load(rates, each, heads), _load(biases, each, heads)
            for offset in range(begin, end):
                at, gates = (
                    (start + offset) * gate_stride,
                    rows + (start + offset) * width + channels,
                )
                decay = rate * _softplus(_load(decays + at, each, heads) + bias)
                strength = max_strength / (1.0 + tl.exp(-_load(strengths + at, each, heads)))
                tl.store(gates + each, decay, mask=each < heads)
                tl.store(gates + heads + each, strength, mask=each < heads)
        elif begin < end:
            lanes = tile * TILE + tl.arange(0, TILE)
            inputs, position = mixed + start * stride, tl.load(span + 4) + tl.load(span + 5)
            own = rings + tl.load(span).to(tl.int64) * ring * channels
            third = _earlier_input(inputs, stride, own, ring, position, begin - 3, lanes, channels)
            second = _earlier_input(inputs, stride, own, ring, position, begin - 2, lanes, channels)
            last = _earlier_input(inputs, stride, own, ring, position, begin - 1, lanes, channels)
            third_tap = _load(taps, lanes, channels)
            second_tap = _load(taps + channels, lanes, channels)
            last_tap = _load(taps + 2 * channels, lanes, channels)
            own_tap = _load(taps + 3 * channels, lanes, channels)
            for offset in range(begin, end):
                x = _load(mixed + (start + offset) * stride, lanes, channels)
                total = x * own_tap + third * third_tap + second * second_tap + last * last_tap
                result = _normalized(_silu(total), tile * TILE, groups, KEY, TILE)
                tl.store(rows + (start + offset) * width + lanes, result, mask=lanes < channels)
                third, second, last = second, last, x
            # Only the first piece reads the ring, so it is the one that may overwrite it.
            if begin == 0:
                for offset in range(tl.maximum(size - ring, 0), size):
                    kept = tl.load(mixed + (start + offset) * stride + lanes, mask=lanes < channels)
                    place = own + (position + offset) % ring * channels
                    tl.store(place + lanes, kept, mask=lanes < channels)


@triton.jit(do_not_specialize=["tokens", "heads"])
def norm_and_gate(
    output: T, gate: T, stride: T, head_stride: T, weight: T, epsilon: T, gated: T, tokens: T,
    heads: T, VALUE: tl.constexpr, COLUMNS: tl.constexpr, HEADS: tl.constexpr,
) -> None:  # fmt: skip
    """A task is `HEADS` heads of one token. `COLUMNS` is `VALUE`, rounded up to a power of two."""
    tiles, columns = tl.cdiv(heads, HEADS), tl.arange(0, COLUMNS)
    scale = _load(weight, columns, VALUE)[None, :]
    for task in range(tl.program_id(0), tokens * tiles, tl.num_programs(0)):
        token = tl.cast(task // tiles, tl.int64)
        head = (task % tiles * HEADS + tl.arange(0, HEADS))[:, None]
        inside = (head < heads) & (columns[None, :] < VALUE)
        first, cells = token * heads * VALUE, head * VALUE + columns[None, :]
        x = tl.load(output + first + cells, mask=inside, other=0.0)
        gate_cells = head * head_stride + columns[None, :]
        z = tl.load(gate + token * stride + gate_cells, mask=inside, other=0.0).to(tl.float32)
        factor = 1.0 / tl.sqrt(tl.sum(x * x, axis=1) / VALUE + epsilon)
        result = x * factor[:, None] * scale * _silu(z)
        tl.store(gated + first + cells, result.to(gated.dtype.element_ty), mask=inside)


def prepare_rows(
    mixed: Tensor,
    strength: Tensor,
    decay: Tensor,
    weights: GateWeights,
    memory: LayerState,
    step: RecurrentStep,
) -> Tensor:
    assert strength.stride() == decay.stride() and mixed.stride(1) == decay.stride(1) == 1
    sizes, pieces = step.sizes, step.batch.pieces(PIECE.value)
    rows = mixed.new_empty((len(mixed), memory.recent.shape[2]), dtype=torch.float32)
    tasks = len(pieces) * (cdiv(sizes.channels, TILE) + 1)
    convolve_and_gate[(min(runtime.current().compute_units(), tasks),)](
        mixed,
        mixed.stride(0),
        strength,
        decay,
        decay.stride(0),
        memory.inputs,
        weights.taps,
        weights.decay_rate,
        weights.decay_bias,
        float(weights.max_strength),
        step.batch.spans,
        pieces,
        rows,
        count=len(pieces),
        ring=sizes.ring,
        groups=sizes.key_heads,
        heads=sizes.heads,
        channels=sizes.channels,
        KEY=sizes.key_size,
        HEADS=next_power_of_2(sizes.heads),
        TILE=TILE,
    )
    return rows


def gate_output(output: Tensor, gate: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    assert output.is_contiguous() and gate.stride(2) == 1
    tokens, heads, value_size = output.shape
    gated = gate.new_empty(tokens, heads * value_size)
    columns = next_power_of_2(value_size)
    at_once = max(min(2 * TILE // columns, next_power_of_2(heads)), 1)
    tasks = tokens * cdiv(heads, at_once)
    norm_and_gate[(min(runtime.current().compute_units(), tasks),)](
        output,
        gate,
        gate.stride(0),
        gate.stride(1),
        weight,
        epsilon,
        gated,
        tokens=tokens,
        heads=heads,
        VALUE=value_size,
        COLUMNS=columns,
        HEADS=at_once,
    )
    return gated
