"""Holds drafts back at a size of batch until shorter ones have been timed there.

Plain steps measure what speculation has to beat, and growing from there keeps a useless drafter
cheap to find out.
"""

from collections import defaultdict


class Ramp:
    def __init__(self, steps: int) -> None:
        self._steps = steps  # at each limit
        self._timed: dict[int, float] = defaultdict(float)  # by the power of two of requests

    def limit(self, requests: int) -> int:
        """0, 1, 3, 7 and so on."""
        return (1 << int(self._timed[(requests - 1).bit_length()] // self._steps)) - 1

    def climb(self, requests: int, longest: int, weight: float) -> bool:
        """Counts a timed step. Returns whether the limit has risen."""
        if longest < (limit := self.limit(requests)):
            return False
        if longest and not limit:  # no plain step, but a pinned request may never allow one
            weight /= 16
        self._timed[(requests - 1).bit_length()] += weight
        return self.limit(requests) > limit
