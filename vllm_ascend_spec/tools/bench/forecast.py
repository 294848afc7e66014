"""Estimates the time that a comparison still needs."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from vllm_ascend_spec.tools.bench.records import Load, Timing

_WEIGHT_OF_A_GUESS = 0.1  # in units of work, so that measurements soon outweigh it


class Work:
    """A number of like units of work, and the pace at which they have been done so far."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.left = 0.0  # units, including those under way
        self._clock = clock
        self._timed_units = 0.0
        self._timed_seconds = 0.0
        self._last_report: float | None = None  # It is None while no work is under way.

    def guess(self, seconds: float) -> None:
        """Gives the seconds that a unit may take, for use until some have been timed."""
        self._timed_units += _WEIGHT_OF_A_GUESS
        self._timed_seconds += _WEIGHT_OF_A_GUESS * seconds

    @contextmanager
    def doing(self, units: float) -> Iterator[Callable[[float], None]]:
        """Times a block. It may report the share that it has done to the function that it gets."""
        done, last = 0.0, self._clock()

        def report(share: float) -> None:
            nonlocal done, last
            now = self._clock()
            self.left -= units * (share - done)
            self._timed_units += units * (share - done)
            self._timed_seconds += now - last
            done, last = share, now
            self._last_report = now

        report(0)
        try:
            yield report
            report(1)
        finally:
            self._last_report = None

    def seconds_left(self) -> float | None:
        """Returns the estimate, or None while there is nothing to base it on."""
        if not self._timed_units:
            return None
        pace = self._timed_seconds / self._timed_units
        last_report = self._last_report
        # A unit that is overdue does not shorten the ones that follow it.
        under_way = 0 if last_report is None else min(self._clock() - last_report, pace)
        return max(self.left * pace - under_way, 0)


def guess_run_seconds(warm_up: Timing, load: Load) -> float:
    """Returns a first guess at one run's seconds, from one request's short reply."""
    token_seconds = 1 / (warm_up.decode_speed if warm_up.decode_tokens else warm_up.speed)
    prefill_seconds = warm_up.seconds - warm_up.decode_seconds
    reply_seconds = load.sampling["max_tokens"] * token_seconds
    return load.requests * (prefill_seconds + reply_seconds / load.concurrency)
