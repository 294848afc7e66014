"""The Triton kernels of verification on Ascend. torch_body.py defines what they compute.

They run in the order `trim_rows`, `find_cutoffs`, `scan_rows`, `scan_residuals`, `decide`.

Ascend runs one program on each vector core. To keep all cores busy, the tiles of all the requests'
rows are laid end to end, and each program takes an equal *run* of them. Where a run overlaps a row,
that is one *part* of the row. The programs count the rows themselves, so that a captured launch
suits any batch.

The kernels pass partial results on in `notes`, [requests * width, FIELDS, MAX_PARTS], which has one
*note* for each step of each request. Token ids are stored there as float32, which is exact below
2^24.

Throughout, `scale` is the temperature, a *peak* is a largest logit, and a *mass* is a sum of
exp((logit - peak) / scale). The drafter's logits have a temperature of their own, `draft_scale`.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from vllm_ascend_spec.ascend.ops.verify.ascend_tiles import (
    acceptance_uniform,
    add_mass,
    gumbel_noise,
    keep_best,
    load_tile,
    noise_state,
    raise_cutoff,
)

MAX_PARTS = tl.constexpr(64)
FIELDS = tl.constexpr(11)
# These are offsets into a note. The first field holds two values for the whole row.
CUTOFF = tl.constexpr(0)  # the smallest logit that the filters keep
PARTS = tl.constexpr(1)  # the row's number of parts
# Every other field has a value for each part. `_best_of` relies on a token's field coming right
# after the field of its maximum.
PEAK = tl.constexpr(64)
ARGMAX = tl.constexpr(2 * 64)
MASS = tl.constexpr(3 * 64)
SCORE = tl.constexpr(4 * 64)  # the largest logit / scale + Gumbel noise
DRAW = tl.constexpr(5 * 64)
DRAFT_PEAK = tl.constexpr(6 * 64)
DRAFT_MASS = tl.constexpr(7 * 64)
RESIDUAL_SCORE = tl.constexpr(8 * 64)  # like SCORE, for a draw from the residual
RESIDUAL_DRAW = tl.constexpr(9 * 64)
EXCESS = tl.constexpr(10 * 64)  # the sum of the residual, max(weight * p - q, 0)

# These are the values of batch.Rule.
MATCH, BLOCK = tl.constexpr(0), tl.constexpr(2)

T: TypeAlias = tl.tensor
# These arguments change from step to step, and must not cause another compilation.
_VARYING = ["requests", "width", "first_rows", "end_rows"]


@triton.jit
def _parts_of(note: T, parts: T, other: tl.constexpr) -> T:
    """Loads one field of a note, with `other` in the lanes past the row's last part."""
    lanes = tl.arange(0, MAX_PARTS)
    return tl.load(note + lanes, mask=lanes < parts, other=other)


@triton.jit
def _best_of(note: T, parts: T) -> tuple[T, T]:
    """Returns a field's maximum over the parts, and the token id that goes with it."""
    best, part = tl.max(_parts_of(note, parts, float("-inf")), axis=0, return_indices=True)
    return best, tl.load(note + MAX_PARTS + part).to(tl.int32)


@triton.jit
def _normalizer(peak_note: T, mass_note: T, parts: T, scale: T) -> tuple[T, T]:
    """Combines the parts into the row's peak and the log of its mass."""
    peaks = _parts_of(peak_note, parts, float("-inf"))
    peak = tl.max(peaks, axis=0)
    masses = _parts_of(mass_note, parts, 0.0) * tl.exp((peaks - peak) / scale)
    return peak, tl.log(tl.sum(masses, axis=0))


@triton.jit
def _run_length(first_rows: T, end_rows: T, requests: T, tiles: T) -> T:
    """Returns how many tiles each program takes: enough that no row has over MAX_PARTS parts."""
    total_rows = 0
    for request in range(requests):
        total_rows += tl.load(end_rows + request) - tl.load(first_rows + request)
    return tl.maximum(
        tl.cdiv(total_rows * tiles, tl.num_programs(0)), tl.cdiv(tiles, MAX_PARTS - 1)
    )


@triton.jit
def _own_steps(rows_before: T, size: T, run: T, tiles: T) -> tuple[T, T]:
    """Returns the range of a request's `size` rows that this program's run overlaps."""
    start = tl.program_id(0) * run
    return tl.maximum(start // tiles - rows_before, 0), tl.minimum(
        tl.cdiv(start + run, tiles) - rows_before, size
    )


@triton.jit
def _own_part(rows_before: T, run: T, tiles: T, vocab: T, TILE: tl.constexpr) -> tuple[T, T, T]:
    """Returns the index of this program's part of a row, and the part's range of token ids."""
    start = tl.program_id(0) * run - rows_before * tiles
    part = tl.program_id(0) - rows_before * tiles // run
    return (
        part,
        tl.maximum(start, 0) * TILE,
        tl.minimum(tl.minimum(start + run, tiles) * TILE, vocab),
    )


@triton.jit
def _count_parts(note: T) -> T:
    return tl.load(note + PARTS).to(tl.int32)


@triton.jit
def _draft_of(inputs: T, row: T, end_row: T) -> T:
    """Returns the draft token that a row verifies, or -1 for a request's last row."""
    return tl.where(row + 1 < end_row, tl.load(inputs + tl.minimum(row + 1, end_row - 1)), -1)


@triton.jit
def _log_ratio(
    note: T, row: T, draft_row: T, draft: T, scale: T, draft_scale: T, ONE_HOT: tl.constexpr
) -> T:
    """Returns log(p / q) of a draft token, with -inf in place of NaN."""
    token, parts = tl.maximum(draft, 0), _count_parts(note)
    peak, log_total = _normalizer(note + PEAK, note + MASS, parts, scale)
    logit = tl.load(row + token).to(tl.float32)
    ratio = tl.where(
        logit >= tl.load(note + CUTOFF), (logit - peak) / scale - log_total, float("-inf")
    )
    if not ONE_HOT:
        peak, log_total = _normalizer(note + DRAFT_PEAK, note + DRAFT_MASS, parts, draft_scale)
        ratio -= (tl.load(draft_row + token).to(tl.float32) - peak) / draft_scale - log_total
    return tl.where(ratio > float("-inf"), ratio, float("-inf"))


@triton.jit(do_not_specialize=["requests", "first_rows", "end_rows", "ends", "sizes"])
def trim_rows(inputs: T, first_rows: T, end_rows: T, requests: T, ends: T, sizes: T) -> None:
    """Ends each request's rows at its first missing draft token.

    Async scheduling gives a lookup draft all its rows before it is known how many it fills.
    """
    for request in range(tl.program_id(0), requests, tl.num_programs(0)):
        first_row, end_row = tl.load(first_rows + request), tl.load(end_rows + request)
        end = end_row
        for row in range(first_row + 1, end_row):
            end = tl.where(tl.load(inputs + row) < 0, tl.minimum(end, row), end)
        tl.store(ends + request, end)
        tl.store(sizes + request, end - first_row)


@triton.jit(do_not_specialize=_VARYING)
def find_cutoffs(
    logits: T, row_stride: T, first_rows: T, end_rows: T, slots: T, temperatures: T, cutoffs: T,
    requests: T, width: T, vocab: T, top_ks: T, top_ps: T, min_ps: T, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the smallest logit of each row that min-p, top-k and top-p keep."""
    programs = tl.num_programs(0)
    own_step = tl.program_id(0)  # the programs take whole rows, round-robin
    for request in range(requests):
        first_row = tl.load(first_rows + request)
        size = tl.load(end_rows + request) - first_row
        for step in range(own_step, size, programs):
            slot = tl.load(slots + request)
            scale, top_k = tl.load(temperatures + slot), tl.load(top_ks + slot)
            top_p, min_p = tl.load(top_ps + slot), tl.load(min_ps + slot)
            cutoff = float("-inf")
            if (scale > 0.0) & ((top_k < vocab) | (top_p < 1.0) | (min_p > 0.0)):
                row = logits + (first_row + step).to(tl.int64) * row_stride
                peak = float("-inf")
                for first in range(0, vocab, TILE):
                    values = load_tile(row, first + tl.arange(0, TILE), vocab, float("-inf"))
                    peak = tl.maximum(peak, tl.max(values, axis=0))
                if (peak > float("-inf")) & (peak < float("inf")):
                    if min_p > 0.0:
                        cutoff = peak + scale * tl.log(min_p)
                    if top_k < vocab:
                        count = top_k.to(tl.float32)
                        cutoff = raise_cutoff(row, vocab, cutoff, peak, scale, count, False, TILE)
                    if top_p < 1.0:
                        cutoff = raise_cutoff(row, vocab, cutoff, peak, scale, top_p, True, TILE)
            tl.store(cutoffs + request * width + step, cutoff)
        own_step = (own_step + programs - size % programs) % programs


@triton.jit(do_not_specialize=[*_VARYING, "filtered"])
def scan_rows(
    logits: T, row_stride: T, first_rows: T, end_rows: T, slots: T, temperatures: T, notes: T,
    requests: T, width: T, vocab: T, inputs: T, positions: T, seeds: T, seeded: T, draft_logits: T,
    draft_steps: T, draft_temperatures: T, cutoffs: T, filtered: T,
    RULE: tl.constexpr, ONE_HOT: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Notes each part's peak, its Gumbel-max draw and, if the rule needs them, its masses."""
    tiles, rows_before = tl.cdiv(vocab, TILE), 0
    run = _run_length(first_rows, end_rows, requests, tiles)
    for request in range(requests):
        first_row, end_row = tl.load(first_rows + request), tl.load(end_rows + request)
        first_step, end_step = _own_steps(rows_before, end_row - first_row, run, tiles)
        for step in range(first_step, end_step):
            index, slot = first_row + step, tl.load(slots + request)
            scale = tl.load(temperatures + slot)
            note = notes + (request * width + step) * FIELDS * MAX_PARTS
            part, begin, end = _own_part(rows_before + step, run, tiles, vocab, TILE)
            if end == vocab:
                tl.store(note + PARTS, (part + 1).to(tl.float32))
            cutoff = float("-inf")
            if filtered != 0:
                cutoff = tl.load(cutoffs + request * width + step)
            if part == 0:
                tl.store(note + CUTOFF, cutoff)
            row = logits + index.to(tl.int64) * row_stride
            state = noise_state(tl.load(seeds + slot), tl.load(positions + index))
            peak, argmax, mass, score, draw = float("-inf"), 0, 0.0, float("-inf"), 0
            for first in range(begin, end, TILE):
                tokens = first + tl.arange(0, TILE)
                values = load_tile(row, tokens, end, cutoff)
                old_peak = peak
                peak, argmax = keep_best(values, first, peak, argmax)
                if scale > 0.0:
                    noisy = values / scale + gumbel_noise(state, tokens)
                    score, draw = keep_best(noisy, first, score, draw)
                    if RULE != MATCH:
                        mass = add_mass(values, old_peak, peak, mass, scale)
            tl.store(note + PEAK + part, peak)
            tl.store(note + ARGMAX + part, tl.cast(argmax, tl.float32))
            tl.store(note + MASS + part, mass)
            tl.store(note + SCORE + part, score)
            tl.store(note + DRAW + part, tl.cast(draw, tl.float32))
            if not ONE_HOT:
                draft_peak, draft_mass = float("-inf"), 0.0
                if (scale > 0.0) & (index + 1 < end_row):
                    draft_row = draft_logits + (slot * draft_steps + step) * vocab
                    draft_scale = tl.load(draft_temperatures + slot)
                    for first in range(begin, end, TILE):
                        draft_values = load_tile(
                            draft_row, first + tl.arange(0, TILE), end, float("-inf")
                        )
                        new_peak = tl.maximum(draft_peak, tl.max(draft_values, axis=0))
                        draft_mass = add_mass(
                            draft_values, draft_peak, new_peak, draft_mass, draft_scale
                        )
                        draft_peak = new_peak
                tl.store(note + DRAFT_PEAK + part, draft_peak)
                tl.store(note + DRAFT_MASS + part, draft_mass)
        rows_before += end_row - first_row


@triton.jit(do_not_specialize=_VARYING)
def scan_residuals(
    logits: T, row_stride: T, first_rows: T, end_rows: T, slots: T, temperatures: T, notes: T,
    requests: T, width: T, vocab: T, inputs: T, positions: T, seeds: T, seeded: T, draft_logits: T,
    draft_steps: T, draft_temperatures: T,
    RULE: tl.constexpr, ONE_HOT: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    """Notes each part's sum of the residual, and a draw from it for use after a rejection."""
    tiles, rows_before = tl.cdiv(vocab, TILE), 0
    run = _run_length(first_rows, end_rows, requests, tiles)
    for request in range(requests):
        first_row, end_row = tl.load(first_rows + request), tl.load(end_rows + request)
        first_step, end_step = _own_steps(rows_before, end_row - first_row, run, tiles)
        slot = tl.load(slots + request)
        scale, draft_scale = tl.load(temperatures + slot), tl.load(draft_temperatures + slot)
        uses_rule = (scale > 0.0) & (tl.load(seeded + slot) == 0)
        num_draft_tokens = tl.where(uses_rule, end_row - first_row - 1, 0)
        for step in range(first_step, tl.minimum(end_step, num_draft_tokens)):
            note = notes + (request * width + step) * FIELDS * MAX_PARTS
            index, parts = first_row + step, _count_parts(note)
            row = logits + index.to(tl.int64) * row_stride
            draft_row = draft_logits + (slot * draft_steps + step) * vocab
            log_weight = 0.0
            if RULE == BLOCK:
                for earlier in range(step):
                    ratio = _log_ratio(
                        notes + (request * width + earlier) * FIELDS * MAX_PARTS,
                        logits + (first_row + earlier).to(tl.int64) * row_stride,
                        draft_logits + (slot * draft_steps + earlier) * vocab,
                        tl.load(inputs + first_row + earlier + 1), scale, draft_scale, ONE_HOT,
                    )  # fmt: skip
                    log_weight = tl.minimum(log_weight + ratio, 0.0)
            peak, log_total = _normalizer(note + PEAK, note + MASS, parts, scale)
            if not ONE_HOT:
                draft_peak, draft_total = _normalizer(
                    note + DRAFT_PEAK, note + DRAFT_MASS, parts, draft_scale
                )
            draft, cutoff = tl.load(inputs + index + 1), tl.load(note + CUTOFF)
            state = noise_state(tl.load(seeds + slot), tl.load(positions + index))
            part, begin, end = _own_part(rows_before + step, run, tiles, vocab, TILE)
            score, draw, excess = float("-inf"), 0, 0.0
            # This loop has the most values at once, so it takes half a tile at a time.
            for first in range(begin, end, TILE // 2):
                tokens = first + tl.arange(0, TILE // 2)
                values = load_tile(row, tokens, end, cutoff)
                log_p = (values - peak) / scale + (log_weight - log_total)
                if ONE_HOT:
                    share = tl.where(tokens == draft, 0.0, 1.0)
                else:
                    draft_values = load_tile(draft_row, tokens, end, float("-inf"))
                    log_q = (draft_values - draft_peak) / draft_scale - draft_total
                    share = 1.0 - tl.exp(log_q - log_p)
                    share = tl.where(share > 0.0, share, 0.0)
                excess += tl.sum(share * tl.exp(log_p), axis=0)
                noisy = values / scale + tl.log(share) + gumbel_noise(state, tokens)
                score, draw = keep_best(noisy, first, score, draw)
            tl.store(note + RESIDUAL_SCORE + part, score)
            tl.store(note + RESIDUAL_DRAW + part, tl.cast(draw, tl.float32))
            tl.store(note + EXCESS + part, excess)
        rows_before += end_row - first_row


@triton.jit(do_not_specialize=[*_VARYING, "unusable"])
def decide(
    logits: T, row_stride: T, first_rows: T, end_rows: T, slots: T, temperatures: T, notes: T,
    requests: T, width: T, vocab: T, inputs: T, positions: T, seeds: T, seeded: T, draft_logits: T,
    draft_steps: T, draft_temperatures: T, tokens: T, num_tokens: T, unusable: T,
    RULE: tl.constexpr, ONE_HOT: tl.constexpr,
) -> None:  # fmt: skip
    """Reads each request's notes, and writes its accepted draft tokens and its last token."""
    for request in range(tl.program_id(0), requests, tl.num_programs(0)):
        first_row, end_row = tl.load(first_rows + request), tl.load(end_rows + request)
        slot = tl.load(slots + request)
        scale, seed = tl.load(temperatures + slot), tl.load(seeds + slot)
        uses_rule = (scale > 0.0) & (tl.load(seeded + slot) == 0)
        accepted, last_token, last_unusable, log_weight = 0, 0, 0, 0.0
        continues = 1  # Triton has no `break`
        for step in range(end_row - first_row):
            if continues != 0:
                index = first_row + step
                note = notes + (request * width + step) * FIELDS * MAX_PARTS
                parts = _count_parts(note)
                peak, argmax = _best_of(note + PEAK, parts)
                usable = (peak > float("-inf")) & (peak < float("inf"))
                _, draw = _best_of(note + SCORE, parts)
                token = tl.where(usable & (scale > 0.0), draw, argmax)
                draft = _draft_of(inputs, index, end_row)
                has_draft = usable & (draft >= 0)
                continues = (has_draft & (token == draft)).to(tl.int32)
                ends_here = 1
                if RULE != MATCH:  # noqa: SIM102 (decided at compile time)
                    if uses_rule:
                        ratio, excess = float("-inf"), 0.0
                        if has_draft:
                            ratio = _log_ratio(
                                note, logits + index.to(tl.int64) * row_stride,
                                draft_logits + (slot * draft_steps + step) * vocab,
                                draft, scale, tl.load(draft_temperatures + slot), ONE_HOT,
                            )  # fmt: skip
                            score, redraw = _best_of(note + RESIDUAL_SCORE, parts)
                            token = tl.where(score > float("-inf"), redraw, argmax)
                            excess = tl.sum(_parts_of(note + EXCESS, parts, 0.0), axis=0)
                        if RULE == BLOCK:
                            # This tests the prefix of `step` draft tokens, like `_by_block` in
                            # torch_body.py.
                            weight = tl.exp(log_weight)
                            total = excess + 1.0 - weight
                            threshold = tl.where(total > 0.0, excess / total, 1.0)
                            previous = tl.maximum(step - 1, 0)
                            salt = (seed * 0 + previous) << 32
                            position = tl.load(positions + first_row + previous)
                            uniform = acceptance_uniform(seed ^ salt, position)
                            passes = uniform <= tl.where(has_draft, threshold, weight)
                            ends_here = ((step == 0) | passes).to(tl.int32)
                            log_weight = tl.minimum(log_weight + ratio, 0.0)
                            continues = (log_weight > float("-inf")).to(tl.int32)
                        else:
                            uniform = acceptance_uniform(seed, tl.load(positions + index))
                            continues = (ratio > tl.log(uniform)).to(tl.int32)
                accepted = tl.where(ends_here != 0, step, accepted)
                last_token = tl.where(ends_here != 0, token, last_token)
                last_unusable = tl.where(ends_here != 0, 1 - usable.to(tl.int32), last_unusable)
        for step in range(width):
            kept = tl.where(step < accepted, _draft_of(inputs, first_row + step, end_row), -1)
            kept = tl.where(step == accepted, last_token, kept)
            tl.store(tokens + request * width + step, kept.to(tl.int64))
        tl.store(num_tokens + request, accepted + 1)
        tl.store(unusable + request, last_unusable)
