"""Predicts a step's time from the steps measured so far.

The time is a weighted sum of features: a fixed cost, the target's rows, the draft steps, the KV
lengths, prompt tokens and KV catch-up. Non-negative least squares fits the weights to two kinds of
sample:

- A *steady* step only decodes, and its time is known to be its own. It is kept under its shape.
- A *span* is a short run of other steps, whose features and times are summed.
"""

from collections import deque
from functools import lru_cache
from typing import TypeVar

import numpy as np
from scipy.optimize import nnls

from vllm_ascend_spec.speculation.tuner.steps import Shape, Work

# The cost of rows is piecewise linear, with these knots. Rows are nearly free while memory is the
# limit, and cost ever more after that.
_ROW_KNOTS = (0, 2, 4, 8, 16, 32, 64, 128, 256, 512)
# These index the last features, which do not follow from a shape. `_all_features` has their units.
_CONTEXT, _DRAFTER_CONTEXT, _PREFILLED, _DRAFTER_READ, _CATCH_UP = range(-5, 0)
_SAMPLES_PER_SHAPE, _MAX_SHAPES = 9, 48
_SPANS_PER_KIND, _MAX_KINDS = 6, 24
_MAX_SPAN_STEPS = 6
_REFIT_AT_SAMPLES = (2, 5)  # A shape or a kind of span asks for a fit when it has so many samples.
# A token bucket limits the fits to one in so many steps on average, with bursts of so many.
_STEPS_PER_FIT, _MAX_FIT_CREDIT = 48, 12
_MAX_STEPS_UNFITTED = 128
# A drafter is assumed to read so many tokens in the time of a step's fixed cost.
_TOKENS_READ_PER_STEP = 1024

_Key = TypeVar("_Key")
_Sample = TypeVar("_Sample")


@lru_cache(maxsize=1024)
def _shape_features(shape: Shape, prefills: bool) -> np.ndarray:
    """Returns a step's features, with zeros for those that do not follow from its shape."""
    (_, rows, eager), (requests, draft_steps, eager_steps) = shape
    target = (1, eager, prefills, *(max(rows - knot, 0) for knot in _ROW_KNOTS))
    proposer = (draft_steps > 0, max(draft_steps - 1, 0), draft_steps * requests, eager_steps)
    return np.array([*target, *proposer, *[0] * -_CONTEXT], dtype=float)


def _recent_samples(
    table: dict[_Key, deque[_Sample]], key: _Key, max_samples: int, max_keys: int
) -> deque[_Sample]:
    """Returns the samples under `key`. A full table drops its least recently used key."""
    found = table[key] = table.pop(key) if key in table else deque(maxlen=max_samples)
    if len(table) > max_keys:
        del table[next(iter(table))]
    return found


class StepCosts:
    """A fitted model of a step's time, in seconds.

    No cost is negative. One that was never measured tends to look free, which gets it tried. The
    prediction for a shape that was measured is corrected towards that shape's own time.

    An accelerator's host works ahead of it, and hands over a step's output before it drafts. There
    `steps_overlap`: the time between two outputs may hold work of the step before or after, so a
    step is steady only between two others of its shape.
    """

    def __init__(self, steps_overlap: bool) -> None:
        self._steps_overlap = steps_overlap
        self._steady: dict[Shape, deque[tuple[float, int]]] = {}  # (seconds, context)
        # Each span's features, divided by its seconds. Spans are kept by kind, so that the usual
        # ones do not crowd out the rare ones.
        self._spans: dict[tuple[int, ...], deque[np.ndarray]] = {}
        self._open_span: list[tuple[Work, float]] = []
        # Where steps overlap, one is held until the next is known, beside the shape before it.
        self._held: tuple[Work, float] | None = None
        self._shape_before: Shape | None = None
        self._catch_ups = 0  # Spans that had a KV catch-up.
        self._longest_read = 0  # The most tokens that the drafter has read in a measured step.

        self._weights = np.zeros(0)  # [features]
        self._fixed_cost = 0.0  # The first weight.
        self._last_weights: list[float] = []  # Those from _CONTEXT on.
        self._corrections: dict[Shape, float] = {}  # Factors on the fitted time.
        # (shape, prefills) -> (seconds, and more seconds for each token of context)
        self._predictions: dict[tuple[Shape, bool], tuple[float, float]] = {}

        self._steps_unfitted = 0
        self._fit_credit = float(_MAX_FIT_CREDIT)
        self._wants_fit = False
        self.fits = 0

    def record(self, work: Work, seconds: float) -> None:
        """Takes in a measured step, and fits the model again if that is due."""
        shape = _decode_shape(work)
        if not self._steps_overlap:
            self._add_sample(work, seconds, shape is not None)
            self._close_span()
        else:
            if self._held:
                held, held_seconds = self._held
                steady = shape is not None and self._shape_before == shape == _decode_shape(held)
                self._add_sample(held, held_seconds, steady)
                self._shape_before = _decode_shape(held)
            self._held = work, seconds
        self._steps_unfitted += 1
        self._fit_credit = min(self._fit_credit + 1 / _STEPS_PER_FIT, _MAX_FIT_CREDIT)
        due = self._wants_fit or self._steps_unfitted >= _MAX_STEPS_UNFITTED
        if due and self._fit_credit >= 1:
            self.fit()

    def interrupt(self) -> None:
        """Notes that a step went by untimed."""
        self._close_span()
        self._shape_before = self._held = None

    def _add_sample(self, work: Work, seconds: float, steady: bool) -> None:
        if steady:
            samples = _recent_samples(self._steady, work.shape, _SAMPLES_PER_SHAPE, _MAX_SHAPES)
            samples.append((seconds, work.context))
            self._wants_fit |= len(samples) in _REFIT_AT_SAMPLES
        else:
            self._open_span.append((work, seconds))
        if steady or len(self._open_span) >= _MAX_SPAN_STEPS:
            self._close_span()

    def _close_span(self) -> None:
        if not self._open_span:
            return
        works, times = zip(*self._open_span, strict=True)
        total = sum(map(_all_features, works))
        self._open_span = []
        lengths = sorted(work.longest or 0 for work in works)
        caught_up = any(work.caught_up for work in works)
        # Prompt tokens are grouped by powers of 8, and requests by powers of 2.
        prefills = (sum(work.prefilled for work in works).bit_length() + 2) // 3
        size = (works[0].requests - 1).bit_length()
        kind = (size, lengths[0], lengths[-1], caught_up, prefills)
        spans = _recent_samples(self._spans, kind, _SPANS_PER_KIND, _MAX_KINDS)
        spans.append(np.divide(total, sum(times)))
        self._catch_ups += caught_up
        self._longest_read = max(self._longest_read, *map(_drafter_read, works))
        self._wants_fit |= len(spans) in _REFIT_AT_SAMPLES or (caught_up and self._catch_ups == 2)

    def fit(self) -> None:
        """Fits the weights. Each sample's features are divided by its time, so a perfect fit gives
        1 for every sample, and a span in which the machine paused counts for little."""
        # A shape is represented by its median sample, so that a pause does not count there at all.
        medians, counts = [], []
        for shape, samples in self._steady.items():
            seconds, context = sorted(samples)[(len(samples) - 1) // 2]
            medians.append(_all_features(Work(shape, context)) / seconds)
            counts.append(len(samples))
        spans = [span for kind in self._spans.values() for span in kind]
        if not medians and not spans:
            return
        relative = np.array(medians + spans)  # [samples, features]
        weight = np.array(counts + [1] * len(spans))  # [samples]
        # A cost seen once may have been a stall, such as a first compilation. It has to recur.
        relative[:, 1:] *= weight @ (relative[:, 1:] > 0) > 1
        scale = np.sqrt(weight)
        # Of equally good fits, a slight penalty picks the one that blames the fixed cost.
        penalty = 0.02 * np.diag(np.minimum(relative.max(axis=0), np.median(relative[:, 0])))[1:]
        right_side = np.concatenate([scale, np.zeros(len(penalty))])
        system = np.vstack([relative * scale[:, None], penalty])
        self._weights, _ = nnls(system, right_side, maxiter=1000)
        self._fixed_cost = float(self._weights[0])
        self._last_weights = self._weights[_CONTEXT:].tolist()
        # The more samples a shape has, the further its prediction moves to its measured time.
        fitted = (relative[: len(medians)] @ self._weights).tolist()
        self._corrections = {
            shape: max(ratio, 1e-3) ** -(count / (count + 3))
            for shape, ratio, count in zip(self._steady, fitted, counts, strict=True)
            if count > 2
        }
        self._predictions.clear()
        self.fits += 1
        self._fit_credit -= 1
        self._steps_unfitted = 0
        self._wants_fit = False

    def predict(self, shape: Shape, context: float, prefills: bool = False) -> float:
        """Returns a step's time, without that of its prompt tokens or of a KV catch-up."""
        if (known := self._predictions.get((shape, prefills))) is None:
            factor = 1 if prefills else self._corrections.get(shape, 1)
            fixed = max(float(_shape_features(shape, prefills) @ self._weights), 1e-9)
            weights = self._last_weights
            per_thousand = weights[_CONTEXT] + weights[_DRAFTER_CONTEXT] * shape[1].draft_steps
            known = self._predictions[shape, prefills] = factor * fixed, factor * per_thousand / 1e3
        return known[0] + known[1] * context

    def read_time(self, tokens: float) -> float:
        """Returns a drafter's time for so many tokens of a prompt, or of those that it missed."""
        # Short reads say little about a long one, which is too expensive to try as if it were free.
        unseen = tokens - 2 * self._longest_read
        guess = max(
            self._fixed_cost / _TOKENS_READ_PER_STEP, self._last_weights[_PREFILLED] / 100 / 4
        )
        return max(self._last_weights[_DRAFTER_READ] * tokens / 100, guess * unseen)

    def catch_up_time(self, tokens: int, plain: float) -> float:
        """Returns the time of a KV catch-up over so many tokens. Until two have been measured, its
        fixed cost is taken to be `plain`, the time of a plain step."""
        if not tokens:
            return 0.0
        fixed = plain if self._catch_ups < 2 else self._last_weights[_CATCH_UP]
        return fixed + self.read_time(tokens)


def _decode_shape(work: Work) -> Shape | None:
    """Returns the step's shape, or None if it did more than decode."""
    return None if work.prefilled or work.caught_up else work.shape


def _drafter_read(work: Work) -> int:
    """Returns how many prompt tokens and missed tokens the drafter read."""
    return (work.shape[1].draft_steps > 0) * work.prefilled + work.caught_up


def _all_features(work: Work) -> np.ndarray:
    shape, context, _, prefilled, caught_up, _ = work
    features = _shape_features(shape, prefilled > 0).copy()
    features[_CONTEXT] = context / 1e3
    features[_DRAFTER_CONTEXT] = shape[1].draft_steps * context / 1e3
    features[_PREFILLED] = prefilled / 100
    features[_CATCH_UP] = caught_up > 0
    features[_DRAFTER_READ] = _drafter_read(work) / 100
    return features
