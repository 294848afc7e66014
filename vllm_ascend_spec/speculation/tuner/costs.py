"""Predicts a step's time from the steps that were timed at start-up, and those measured since.

The time is a weighted sum of features: a fixed cost, the target's rows, the draft steps, the KV
lengths, prompt tokens and KV catch-up. Start-up gives the relative costs of rows, draft steps and
eager steps. Real steps add what it could not see, and outweigh it wherever they differ.
"""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from vllm_ascend_spec.speculation.tuner.regression import Regression
from vllm_ascend_spec.speculation.tuner.steps import Shape, Timing, Work
from vllm_ascend_spec.speculation.tuner.windows import Window, Windows, drafter_read

# The cost of rows is piecewise linear, with these knots. Rows are nearly free while memory is the
# limit, and cost ever more after that.
_ROW_KNOTS = (0, 2, 4, 8, 16, 32, 64, 128, 256, 512)
# In a mixture of experts the first rows cost most, since later ones find their experts read.
_SATURATING_AT = (4,)
# These index the last features, which do not follow from a shape. `_all_features` has their units.
# Start-up sees none of them. The first is the scheduler's part of a step's fixed cost. The second
# is what a row costs more in a step whose prompt tokens have taken the free ones. The third is
# the attention of draft tokens, which grows with the context.
_HOST, _ROWS_IN_PREFILL, _DRAFTS_CONTEXT = range(-8, -5)
_CONTEXT, _DRAFTER_CONTEXT, _PREFILLED, _DRAFTER_READ, _CATCH_UP = range(-5, 0)
# A sample counts as at most so many steps, because all the steps of one spell may be wrong alike.
_MAX_REPEATS = 3
# A sample of start-up counts as so many steps at first, which is more than one stall can.
_STARTUP_TRUST = 8
# Its trust fades with each window that compares its shape with another, and so much as fast with
# those that compare other shapes.
_FADING_BY_OTHERS = 1 / 12
# A token bucket limits the fits to one in so many steps on average, with bursts of so many.
_STEPS_PER_FIT, _MAX_FIT_CREDIT = 48, 12
_MAX_STEPS_UNFITTED = 128
# A drafter is assumed to read so many tokens in the time of a step's fixed cost.
_TOKENS_READ_PER_STEP = 1024


@lru_cache(maxsize=1024)
def _shape_features(shape: Shape, prefills: bool) -> np.ndarray:
    """Returns a step's features, with zeros for those that do not follow from its shape."""
    (_, rows, eager), (requests, draft_steps, eager_steps) = shape
    target = (1, eager, prefills, *(max(rows - knot, 0) for knot in _ROW_KNOTS))
    target += tuple(min(rows, knot) - 1 for knot in _SATURATING_AT)
    proposer = (draft_steps > 0, max(draft_steps - 1, 0), draft_steps * requests, eager_steps)
    return np.array([*target, *proposer, *[0] * -_HOST], dtype=float)


class StepCosts:
    """A fitted model of a step's time, in seconds at the machine's usual speed.

    No cost is negative. One that was never measured tends to look free, which gets it tried. The
    prediction for a shape that was measured is corrected towards that shape's own time.
    """

    def __init__(self, steps_overlap: bool) -> None:
        """`Windows` explains `steps_overlap`."""
        self._windows = Windows(steps_overlap, _all_features)
        self._startup: list[Window] = []  # It has one window, or none.
        # Start-up says nothing of steps with long prompts, so it misleads where all steps have one.
        self.uses_startup = True

        self._weights = np.zeros(0)  # [features]
        self._fixed_cost = 0.0
        self._last_weights: list[float] = []  # Those from _HOST on.
        self._corrections: dict[Shape, float] = {}  # Factors on the fitted time.
        # (shape, prefills) -> (seconds, and more seconds for each token of context)
        self._predictions: dict[tuple[Shape, bool], tuple[float, float]] = {}

        self._steps_unfitted = 0
        self._fit_credit = float(_MAX_FIT_CREDIT)
        self.fits = 0

    def start_from(self, timings: Sequence[Timing]) -> None:
        """Takes in the steps that were timed at start-up. There must be at least one."""
        features = [_shape_features(work.shape, work.prefilled > 0) for work, _ in timings]
        window = Window(
            features=np.array(features),
            seconds=[seconds for _, seconds in timings],
            repeats=[_MAX_REPEATS] * len(timings),
            shapes=[None if work.prefilled else work.shape for work, _ in timings],
        )
        self._startup = [window]
        self.fit()

    def record(self, work: Work, seconds: float) -> None:
        """Takes in a measured step, and fits the model again if that is due."""
        self._windows.record(work, seconds)
        self._steps_unfitted += 1
        self._fit_credit = min(self._fit_credit + 1 / _STEPS_PER_FIT, _MAX_FIT_CREDIT)
        due = self._windows.has_news or self._steps_unfitted >= _MAX_STEPS_UNFITTED
        if due and self._fit_credit >= 1:
            self.fit()

    def interrupt(self) -> None:
        """Notes that a step went by untimed."""
        self._windows.interrupt()

    def fit(self) -> None:
        measured = list(self._windows)
        timed = self._startup if self.uses_startup or not measured else []
        if not (windows := timed + measured):
            return
        features = np.concatenate([window.features for window in windows])
        repeats = np.minimum([n for window in windows for n in window.repeats], _MAX_REPEATS)
        # A cost seen once may have been a stall, such as a first compilation. It has to recur.
        features[:, 1:] *= repeats @ (features[:, 1:] > 0) > 1
        window_of = np.repeat(range(len(windows)), [len(window.seconds) for window in windows])
        trust = repeats.astype(float)
        for startup in timed:
            trust[: len(startup.shapes)] = _startup_trust(startup, measured)
        regression = Regression(
            features,
            seconds=np.array([seconds for window in windows for seconds in window.seconds]),
            trust=trust,
            window_of=window_of,
        )
        self._weights = regression.weights(self._weights if self.fits else None)
        self._last_weights = self._weights[_HOST:].tolist()
        self._fixed_cost = float(self._weights[0]) + self._last_weights[_HOST]
        shapes = [shape for window in windows for shape in window.shapes]
        self._corrections = regression.corrections(self._weights, shapes)
        self._predictions.clear()
        self.fits += 1
        self._fit_credit -= 1
        self._steps_unfitted = 0
        self._windows.has_news = False

    def predict(self, shape: Shape, context: float, prefills: bool = False) -> float:
        """Returns a step's time, without that of its prompt tokens or of a KV catch-up."""
        if (known := self._predictions.get((shape, prefills))) is None:
            factor = 1 if prefills else self._corrections.get(shape, 1)
            weights = self._last_weights
            fixed = float(_shape_features(shape, prefills) @ self._weights) + weights[_HOST]
            fixed = max(fixed + prefills * shape[0].rows * weights[_ROWS_IN_PREFILL], 1e-9)
            per_thousand = weights[_CONTEXT] + weights[_DRAFTER_CONTEXT] * shape[1].draft_steps
            per_thousand += weights[_DRAFTS_CONTEXT] * _drafts(shape)
            known = self._predictions[shape, prefills] = factor * fixed, factor * per_thousand / 1e3
        return known[0] + known[1] * context

    def read_time(self, tokens: float) -> float:
        """Returns a drafter's time for so many tokens of a prompt, or of those that it missed."""
        # Short reads say little about a long one, which is too expensive to try as if it were free.
        unseen = tokens - 2 * self._windows.longest_read
        guess = max(
            self._fixed_cost / _TOKENS_READ_PER_STEP, self._last_weights[_PREFILLED] / 100 / 4
        )
        return max(self._last_weights[_DRAFTER_READ] * tokens / 100, guess * unseen)

    def catch_up_time(self, tokens: int, plain: float) -> float:
        """Returns the time of a KV catch-up over so many tokens. Until two have been measured, its
        fixed cost is taken to be `plain`, the time of a plain step."""
        if not tokens:
            return 0.0
        fixed = plain if self._windows.catch_ups < 2 else self._last_weights[_CATCH_UP]
        return fixed + self.read_time(tokens)


def _startup_trust(startup: Window, measured: list[Window]) -> list[float]:
    """Returns how many steps each sample of start-up counts for."""
    comparisons = [window for window in measured if len(window.shapes) > 1]
    by_shape = Counter(shape for window in comparisons for shape in set(window.shapes))
    others = _FADING_BY_OTHERS * len(comparisons)
    return [_STARTUP_TRUST / (max(by_shape[shape], 1) + others) for shape in startup.shapes]


def _drafts(shape: Shape) -> float:
    """Returns the mean of the requests' rows for draft tokens."""
    return shape[0].rows / shape[0].requests - 1


def _all_features(work: Work) -> np.ndarray:
    shape, context, _, prefilled, caught_up, _ = work
    features = _shape_features(shape, prefilled > 0).copy()
    features[_HOST] = 1
    features[_ROWS_IN_PREFILL] = (prefilled > 0) * shape[0].rows
    features[_CONTEXT] = context / 1e3
    features[_DRAFTS_CONTEXT] = _drafts(shape) * context / 1e3
    features[_DRAFTER_CONTEXT] = shape[1].draft_steps * context / 1e3
    features[_PREFILLED] = prefilled / 100
    features[_CATCH_UP] = caught_up > 0
    features[_DRAFTER_READ] = drafter_read(work) / 100
    return features
