"""Fits the costs of steps on a machine whose speed drifts, and which sometimes stalls.

The model is `log(seconds) = log(features @ weights) + the window's slowness + noise`. The slowness
is a random effect, so what a step costs is learnt mostly from the steps beside it, and little from
those of another time. Large errors count by their size and not by its square, as in a median.
"""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import nnls

from vllm_ascend_spec.speculation.tuner.steps import Shape

# These are the usual sizes of a step's noise and of a window's slowness, as logarithms.
_NOISE, _DRIFT = 0.07, 0.25
_ITERATIONS, _REWEIGHTINGS = 3, 3
_PENALTY = 0.01
# A shape's prediction moves halfway to its measured time after so many steps.
_HALF_CORRECTED_AT = 3


class Regression:
    def __init__(
        self, features: np.ndarray, seconds: np.ndarray, trust: np.ndarray, window_of: np.ndarray
    ) -> None:
        """`features` is [samples, features], and the first is the fixed cost. The others are
        [samples]. `trust` is in steps, and `window_of` counts up from 0."""
        self._features = features
        self._seconds = seconds
        self._trust = trust
        self._window_of = window_of
        self._starts = np.flatnonzero(np.diff(window_of, prepend=-1))  # [windows]

    def weights(self, start: np.ndarray | None) -> np.ndarray:
        """Returns the non-negative cost of each feature, by Gauss-Newton steps from `start`."""
        if (weights := start) is None:
            relative = self._features / self._seconds[:, None]
            weights = _solve(relative, np.ones(len(relative)), relative)
        for _ in range(_ITERATIONS):
            predicted, errors = self._errors(weights)
            relative = self._features / predicted[:, None]
            system = self._whitened(np.column_stack([relative, 1 + errors]), errors)
            weights = _solve(system[:, :-1], system[:, -1], relative)
        return weights

    def corrections(
        self, weights: np.ndarray, shapes: Sequence[Shape | None]
    ) -> dict[Shape, float]:
        """Returns a factor on each shape's fitted time. `shapes` is [samples]."""
        columns = {shape: place for place, shape in enumerate(dict.fromkeys(filter(None, shapes)))}
        places = np.array([columns[shape] if shape else -1 for shape in shapes])
        _, errors = self._errors(weights)
        is_shape = places[:, None] == np.arange(len(columns))  # [samples, shapes]
        system = self._whitened(np.column_stack([is_shape, errors]), errors)
        products = system[:, :-1].T @ system
        ridge = _HALF_CORRECTED_AT * np.eye(len(columns))
        logarithms = np.linalg.solve(products[:, :-1] + ridge, products[:, -1])
        return dict(zip(columns, np.exp(logarithms).tolist(), strict=True))

    def _errors(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each sample's predicted seconds, and the logarithm of its own over those."""
        predicted = np.maximum(self._features @ weights, self._seconds / 100)
        return predicted, np.log(self._seconds / predicted)

    def _whitened(self, columns: np.ndarray, errors: np.ndarray) -> np.ndarray:
        """Returns the [samples, n] `columns` in the form that ordinary least squares needs: less
        most of their window's mean, and scaled by how far each sample is believed."""
        window_of, starts = self._window_of, self._starts
        belief = self._trust
        total = np.add.reduceat(belief, starts)  # [windows]
        for _ in range(_REWEIGHTINGS):
            slowness = np.add.reduceat(belief * errors, starts) / total
            belief = self._trust / np.hypot(1, (errors - slowness[window_of]) / _NOISE)
            total = np.add.reduceat(belief, starts)
        # That a window ran at the usual speed is believed as much as this many steps.
        usual = (_NOISE / _DRIFT) ** 2 / np.hypot(1, slowness / _DRIFT)
        share = 1 - np.sqrt(usual / (usual + total))
        means = np.add.reduceat(columns * belief[:, None], starts) * (share / total)[:, None]
        return (columns - means[window_of]) * np.sqrt(belief)[:, None]


def _solve(system: np.ndarray, right_side: np.ndarray, relative: np.ndarray) -> np.ndarray:
    """Solves by non-negative least squares. `relative` is each sample's features over its time."""
    # Of equally good fits, a slight penalty picks the one that blames the fixed cost.
    penalty = _PENALTY * np.diag(np.minimum(relative.max(axis=0), np.median(relative[:, 0])))[1:]
    right_side = np.concatenate([right_side, np.zeros(len(penalty))])
    weights: np.ndarray = nnls(np.vstack([system, penalty]), right_side, maxiter=1000)[0]
    return weights
