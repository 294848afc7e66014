"""The ratio of two engines' speeds, with its confidence interval."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.stats import t

from vllm_ascend_spec.tools.bench.noise import PROCESS_BIAS

WIDEST = 0.10  # An interval that reaches further from its ratio than this share gets the mark.
MARK = "†"
_CONFIDENCE = 0.95


class Sample(NamedTuple):
    """A piece of one engine's work."""

    tokens: float
    seconds: float


@dataclass(frozen=True)
class Ratio:
    value: float
    margin: float  # The interval is from value / (1 + margin) to value * (1 + margin).

    def __str__(self) -> str:
        if np.isinf(self.margin):
            return f"{self.value:.2f} {MARK}"
        low, high = self.value / (1 + self.margin), self.value * (1 + self.margin)
        return f"{self.value:.2f} ({low:.2f} to {high:.2f})" + f" {MARK}" * (self.margin > WIDEST)


def ratio(own: Sequence[Sample], baseline: Sequence[Sample]) -> Ratio:
    """Returns the ratio of the speeds over all the samples, which are paired.

    A mean of the pairs' ratios would hide a loss that falls on a few long samples. The standard
    error is the jackknife's, which allows for samples of different sizes.
    """
    pairs = np.array([own, baseline], dtype=float)  # [engine, sample, (tokens, seconds)]
    totals = pairs.sum(axis=1, keepdims=True)

    def log_ratios(sums: np.ndarray) -> np.ndarray:
        return np.log(sums[0, :, 0] / sums[0, :, 1]) - np.log(sums[1, :, 0] / sums[1, :, 1])

    value = float(np.exp(log_ratios(totals)[0]))
    if (freedom := len(own) - 1) == 0:
        return Ratio(value, np.inf)
    error = np.sqrt(freedom * log_ratios(totals - pairs).var())
    reach = np.hypot(t.isf((1 - _CONFIDENCE) / 2, freedom) * error, PROCESS_BIAS)
    return Ratio(value, float(np.expm1(reach)))
