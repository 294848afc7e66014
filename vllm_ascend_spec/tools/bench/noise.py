"""Tells a difference in speed from noise."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vllm_ascend_spec.tools.bench.records import Timing

_FALSE_ALARMS = 0.05  # over all the comparisons of a run together
# Two processes of one set-up can differ by this much in every round, which rounds cannot show.
_BETWEEN_PROCESSES = 0.03


class Speedup(NamedTuple):
    """Over plain decoding."""

    mean: float
    low: float
    high: float

    def beats(self, other: "Speedup") -> bool:
        return self.low > other.high


PLAIN = Speedup(1, 1, 1)


def speedup(rounds: Sequence[tuple[Timing, Timing]], comparisons: int = 1) -> Speedup:
    """From each round's timing and plain decoding's beside it: Student's interval of the ratios'
    logarithms, widened for the number of comparisons (Bonferroni)."""
    from scipy.stats import t

    logs, margin = np.log([own.speed / plain.speed for own, plain in rounds]), np.inf
    if len(logs) > 1:
        width = t.isf(_FALSE_ALARMS / 2 / comparisons, len(logs) - 1)
        margin = np.hypot(width * logs.std(ddof=1) / np.sqrt(len(logs)), _BETWEEN_PROCESSES)
    return Speedup(*np.exp(logs.mean() + np.array([0, -margin, margin])).tolist())
