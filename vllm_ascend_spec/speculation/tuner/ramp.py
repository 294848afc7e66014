"""Limits the draft length at a batch size that start-up has not timed, until shorter lengths have
been timed there.

Plain steps measure what speculation has to beat. Growing from there makes it cheap to find out that
a drafter is useless.
"""

from collections import defaultdict

_NO_LIMIT = 2**31 - 1


class Ramp:
    def __init__(self, steps_per_limit: int) -> None:
        self._steps_per_limit = steps_per_limit
        # The batch size's log2, rounded up -> the steps that were timed at their limit.
        self._timed: dict[int, float] = defaultdict(float)
        self.timed_rows = 0  # The most rows of a step at start-up. No smaller batch has a limit.

    def limit(self, requests: int) -> int:
        """Returns the longest draft allowed at this batch size: 0, then 1, 3, 7 and so on."""
        if requests <= self.timed_rows:
            return _NO_LIMIT
        return (1 << int(self._timed[(requests - 1).bit_length()] // self._steps_per_limit)) - 1

    def climb(self, requests: int, longest: int, weight: float) -> bool:
        """Counts a timed step. Returns whether the limit has risen."""
        if longest < (limit := self.limit(requests)):
            return False
        # This was no plain step. It counts a little, because a pinned request may never allow one.
        if longest and not limit:
            weight /= 16
        self._timed[(requests - 1).bit_length()] += weight
        return self.limit(requests) > limit
