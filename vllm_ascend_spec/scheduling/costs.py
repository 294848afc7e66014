"""Predicts a step's time from the steps measured so far."""

from collections import deque
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import nnls

# Rows are nearly free while memory is the limit, and cost ever more after that.
_ROW_KNOTS = np.array([0, 4, 6, 8, 12, 16, 32, 64, 128, 256])
_SAMPLES_A_SHAPE = 5
_MOST_SHAPES = 96
_REFIT_EVERY = 16


class Shape(NamedTuple):
    """A decode step, or arrays of them."""

    requests: Any
    drafts: Any  # verified, over all requests
    passes: Any  # of the drafter
    irregular: Any  # has no graph, because the requests' lengths differ or are unusual
    caught_up: Any = 0  # tokens that a rested draft model reads first


def _features(shape: Shape, context: float) -> np.ndarray:
    requests, drafts, passes, irregular, caught_up = np.broadcast_arrays(*map(np.atleast_1d, shape))
    ones = np.ones(len(requests))
    others = (
        ones,
        requests,
        passes > 0,
        passes,
        passes * requests,
        irregular,
        caught_up > 0,
        caught_up / 100,
        ones * context / 1e3,
    )
    rows = np.maximum((requests + drafts)[:, None] - _ROW_KNOTS, 0)
    return np.concatenate([np.stack(others, axis=1), rows], axis=1)


class StepCosts:
    """Fits costs that cannot be negative, so more work never looks cheaper. What was never
    measured tends to look free, which gets it tried."""

    def __init__(self) -> None:
        self._samples: dict[Shape, deque[tuple[np.ndarray, float]]] = {}
        self._weights: np.ndarray | None = None
        self._unfitted = 0

    @property
    def ready(self) -> bool:
        return self._weights is not None

    def record(self, shape: Shape, context: int, seconds: float) -> None:
        samples = self._samples.pop(shape, None) or deque(maxlen=_SAMPLES_A_SHAPE)
        self._samples[shape] = samples  # the most recently seen come last
        if len(self._samples) > _MOST_SHAPES:
            del self._samples[next(iter(self._samples))]
        self._unfitted += 1
        is_news = len(samples) < 2
        samples.append((_features(shape, context)[0], seconds))
        if is_news or self._unfitted >= _REFIT_EVERY:
            self._fit()

    def _fit(self) -> None:
        # Each shape's median sample, so that a pause of the machine does not count.
        medians = [
            sorted(samples, key=lambda sample: sample[1])[(len(samples) - 1) // 2]
            for samples in self._samples.values()
        ]
        counts = np.array([len(samples) for samples in self._samples.values()])
        trust = np.sqrt(counts)
        relative = np.array([features / seconds for features, seconds in medians]) * trust[:, None]
        # A cost seen once may have been a stall, such as a first compilation. It has to recur.
        relative[:, 1:] *= counts @ (relative[:, 1:] > 0) > 1
        # Of equally good fits, a slight penalty picks the one that blames the fixed cost.
        penalty = np.diag(np.r_[0, np.full(relative.shape[1] - 1, 0.02)]) * relative[:, 0].min()
        wanted = np.r_[trust, np.zeros(len(penalty))]
        self._weights, _ = nnls(np.vstack([relative, penalty]), wanted, maxiter=1000)
        self._unfitted = 0

    def predict(self, shape: Shape, context: int) -> np.ndarray:
        assert self._weights is not None
        return np.maximum(_features(shape, context) @ self._weights, 1e-9)

    def catching_up(self, tokens: np.ndarray) -> np.ndarray:
        """The seconds that it adds to a step, for each of these counts."""
        if not tokens.any():
            return np.zeros(len(tokens))
        seconds = self.predict(Shape(0, 0, 0, False, np.r_[0, tokens]), 0)
        return seconds[1:] - seconds[0]
