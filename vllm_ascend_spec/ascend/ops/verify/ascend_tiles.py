"""Triton helpers for ascend_kernels.py, which load tiles of logits, add noise and find cutoffs.

All integers are signed, as Ascend's are. The random streams are those of noise.py.
"""

import triton
import triton.language as tl


@triton.jit
def load_tile(row: tl.tensor, tokens: tl.tensor, end: tl.tensor, cutoff: tl.tensor) -> tl.tensor:
    """Loads logits as float32, with -inf for NaN, for those below `cutoff` and from `end` on."""
    values = tl.load(row + tokens, mask=tokens < end, other=float("-inf")).to(tl.float32)
    return tl.where(values >= cutoff, values, float("-inf"))


@triton.jit
def keep_best(
    scores: tl.tensor, first: tl.tensor, best: tl.tensor, pick: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Folds a tile into a running maximum and its token id. The earliest token wins a tie."""
    top, lane = tl.max(scores, axis=0, return_indices=True)
    return tl.maximum(top, best), tl.where(top > best, first + lane, pick)


@triton.jit
def add_mass(
    values: tl.tensor, old_peak: tl.tensor, peak: tl.tensor, mass: tl.tensor, scale: tl.tensor
) -> tl.tensor:
    """Folds a tile into a running sum of exp((logit - peak) / scale)."""
    base = tl.where(peak > float("-inf"), peak, 0.0)
    return mass * tl.exp((old_peak - base) / scale) + tl.sum(tl.exp((values - base) / scale), 0)


@triton.jit
def _shift_right(words: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Shifts int32 words right as if they were unsigned."""
    return (words >> BITS) & ((1 << (32 - BITS)) - 1)


@triton.jit
def _absorb(state: tl.tensor, word: tl.tensor) -> tl.tensor:
    """Mixes one 32-bit word into a MurmurHash3 state."""
    word = word * -0x3361D2AF
    mixed = state ^ (((word << 15) | _shift_right(word, 17)) * 0x1B873593)
    return ((mixed << 13) | _shift_right(mixed, 19)) * 5 - 0x19AB949C


@triton.jit
def noise_state(seed: tl.tensor, position: tl.tensor) -> tl.tensor:
    """Returns the hash state that all tokens of one row share."""
    state = _absorb(seed.to(tl.int32) * 0, seed.to(tl.int32))
    return _absorb(_absorb(state, (seed >> 32).to(tl.int32)), position.to(tl.int32))


@triton.jit
def gumbel_noise(state: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    bits = _absorb(state, tokens) ^ 16
    bits = (bits ^ _shift_right(bits, 16)) * -0x7A143595
    bits = (bits ^ _shift_right(bits, 13)) * -0x3D4D51CB
    bits = bits ^ _shift_right(bits, 16)
    low = ((bits & 0xFFFF).to(tl.float32) + 0.5) / 65536.0
    u = tl.minimum((_shift_right(bits, 16).to(tl.float32) + low) / 65536.0, 0.99999994)
    # For small u, 1 - u would lose the digits that decide a draw, so -ln(1 - u) uses its series.
    series = u * (1.0 + u * (0.5 + u * (1.0 / 3 + u * (0.25 + u * (0.2 + u / 6.0)))))
    return -tl.log(tl.where(u < 0.0625, series, -tl.log(1.0 - u)))


@triton.jit
def acceptance_uniform(seed: tl.tensor, position: tl.tensor) -> tl.tensor:
    """Returns a uniform number in (0, 1) from Philox 4x32-10, scaled as Triton's `rand` does."""
    zero = position * 0
    low_word = ((zero + 1) << 32) - 1
    a, b, c, d = position & low_word, zero, zero, zero
    low_key, high_key = seed, seed >> 32
    for _ in range(10):
        from_a = a * ((zero - 0x2DAEE0AD) & low_word)
        from_c = c * ((zero - 0x326172A9) & low_word)
        a = ((from_c >> 32) ^ b ^ low_key) & low_word
        c = ((from_a >> 32) ^ d ^ high_key) & low_word
        b, d = from_c, from_a
        low_key, high_key = low_key - 0x61C88647, high_key - 0x4498517B
    folded = tl.where((a >> 31) != 0, low_word - a, a).to(tl.int32)
    return tl.maximum(folded, 1).to(tl.float32) * 4.6566127342e-10


@triton.jit
def split_at(
    row: tl.tensor,
    vocab: tl.tensor,
    pivot: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    BY_MASS: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Splits a row's logits at `pivot`.

    Returns the count or the mass of the finite logits that are at least `pivot`, the smallest of
    those, and the largest logit below `pivot`.
    """
    amount, above, below = 0.0, float("inf"), float("-inf")
    for first in range(0, vocab, TILE):
        values = load_tile(row, first + tl.arange(0, TILE), vocab, float("-inf"))
        inside = (values >= pivot) & (values > float("-inf"))
        if BY_MASS:
            amount += tl.sum(tl.where(inside, tl.exp((values - peak) / scale), 0.0), 0)
        else:
            amount += tl.sum(tl.where(inside, 1.0, 0.0), 0)
        above = tl.minimum(above, tl.min(tl.where(inside, values, float("inf")), 0))
        below = tl.maximum(below, tl.max(tl.where(inside, float("-inf"), values), 0))
    return amount, above, below


@triton.jit
def raise_cutoff(
    row: tl.tensor,
    vocab: tl.tensor,
    cutoff: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    limit: tl.tensor,
    BY_MASS: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Returns the largest cutoff that keeps `limit`: a count of tokens, or a share of the mass.

    It bisects instead of sorting. Each step moves a bound onto a logit, so the result is exact.
    """
    total, low, _below = split_at(row, vocab, cutoff, peak, scale, BY_MASS, TILE)
    if BY_MASS:
        limit *= total
    high = peak
    # Huawei's compiler fails on `while`. No float32 range takes more halvings than this.
    for _ in range(280):
        if low < high:
            pivot = low * 0.5 + high * 0.5
            pivot = tl.where(pivot > low, pivot, high)
            amount, above, below = split_at(row, vocab, pivot, peak, scale, BY_MASS, TILE)
            low = tl.where(amount >= limit, above, low)
            high = tl.where(amount >= limit, high, below)
    return low
