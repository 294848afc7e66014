"""Confidence intervals that tell a difference in speed from noise."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from vllm_ascend_spec.tools.bench.records import Timing

_FALSE_ALARM_RATE = 0.05  # the significance level, for all the comparisons of a run together
# Two processes with the same set-up can differ by this share in every round. The variance between
# rounds does not show that, so it is added to the interval.
PROCESS_BIAS = 0.03


class Speedup(NamedTuple):
    """A speed-up over plain decoding, with the ends of its confidence interval."""

    mean: float
    low: float
    high: float

    def beats(self, other: "Speedup") -> bool:
        return self.low > other.high


PLAIN = Speedup(1, 1, 1)


def speedup(
    rounds: Sequence[tuple[Timing, Timing]],
    comparisons: int = 1,
    speed: Callable[[Timing], float] = attrgetter("speed"),
) -> Speedup:
    """Returns the speed-up, from each round's timings of a set-up and of plain decoding.

    The interval is Student's, on the logarithms of the ratios, with a Bonferroni correction for the
    number of `comparisons`. With only one round it is unbounded. Student's factor falls from 4.3
    with three rounds to 2.4 with eight, so many short rounds tell more than a few long ones.
    """
    from scipy.stats import t

    logs = np.log([speed(own) / speed(plain) for own, plain in rounds])
    margin = np.inf
    if len(logs) > 1:
        critical_value = t.isf(_FALSE_ALARM_RATE / 2 / comparisons, len(logs) - 1)
        margin = np.hypot(critical_value * logs.std(ddof=1) / np.sqrt(len(logs)), PROCESS_BIAS)
    return Speedup(*np.exp(logs.mean() + np.array([0, -margin, margin])).tolist())
