"""Chooses each step's draft lengths, for the most tokens a second."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from vllm_ascend_spec.scheduling.acceptance import Acceptance
from vllm_ascend_spec.scheduling.costs import Shape, StepCosts

_HOPEFUL = (0.7, 0.8)  # the rates assumed before anything is known
_EXPLORE_EVERY = 24
_WORTH_EXPLORING = 0.8  # of the best plan's predicted speed
# The longest drafts of the first steps at each size of batch. Plain steps measure what speculation
# has to beat, and growing from there keeps a useless drafter cheap to find out.
_RAMP = (0, 0, 0, 1, 1, 3, 3, 7)
_SHORTEST_PAUSE, _LONGEST_PAUSE = 4, 64
_CATCH_UP_TOKENS_A_STEP = 1.5  # what probing may spend on a draft model that has rested


@dataclass
class Candidate:
    """A request that may get drafts."""

    cap: int = 0
    pinned: bool = False  # always takes its cap
    behind: int = 0  # tokens that a rested draft model would have to read first
    last_probed: int = -1
    acceptance: Acceptance = field(default_factory=lambda: Acceptance(memory=0.9))


class LengthTuner:
    def __init__(self, lengths: list[int]) -> None:
        self.costs = StepCosts()
        self._lengths = np.array(lengths)
        self._overall = Acceptance(memory=0.98)
        self._steps = 0
        self._ramps: dict[int, Iterator[int]] = {}
        self._undrafted_steps = 0
        self._pause = _SHORTEST_PAUSE

    def observe(self, request: Candidate, offered: int, accepted: int) -> None:
        request.acceptance.observe(offered, accepted)
        self._overall.observe(offered, accepted)
        if accepted:
            self._pause = 0  # if that was a probe, the next follows at once

    def shape_of(self, lengths: list[int], passes: int) -> Shape:
        regular = min(lengths) == max(lengths) and lengths[0] in self._lengths
        return Shape(len(lengths), sum(lengths), passes, not regular)

    def choose(self, requests: list[Candidate], context: int) -> list[int]:
        self._steps += 1
        caps = np.array([request.cap for request in requests])
        floors = caps * [request.pinned for request in requests]
        if caps.any():
            ramp = self._ramps.setdefault(len(requests).bit_length(), iter(_RAMP))
            caps = np.clip(next(ramp, caps), floors, caps)
        if not self.costs.ready or not caps.any():
            return caps.tolist()
        lengths = self._fastest(requests, floors, caps, context)
        if (lengths > floors).any():
            self._undrafted_steps = 0
        else:
            self._probe(requests, lengths)
        return lengths.tolist()

    def _fastest(
        self, requests: list[Candidate], floors: np.ndarray, caps: np.ndarray, context: int
    ) -> np.ndarray:
        count, steps = len(requests), np.arange(caps.max())
        prior = self._overall.rates(_HOPEFUL)
        first, later = np.array([request.acceptance.rates(prior) for request in requests]).T
        gains = first[:, None] * later[:, None] ** steps  # the chance that each draft is kept

        # Plans with one length for everyone.
        even = np.clip(self._lengths[:, None], floors, caps)
        tokens = count + (gains * (steps < even[..., None])).sum(axis=(1, 2))
        longest = even.max(axis=1)
        irregular = (even.min(axis=1) < longest) | (longest != self._lengths)
        speeds = tokens / self.costs.predict(Shape(count, even.sum(1), longest, irregular), context)
        best = int(speeds.argmax())
        if best and self._steps % _EXPLORE_EVERY == 0:
            # Try the neighbours in turn, so that no estimate of their cost or gain goes stale.
            other = best + (1 if self._steps // _EXPLORE_EVERY % 2 else -1)
            if other < len(even) and speeds[other] >= _WORTH_EXPLORING * speeds[best]:
                return even[other]
        owners, places = np.nonzero((steps >= floors[:, None]) & (steps < caps[:, None]))
        if count == 1 or not len(owners):
            return even[best]

        # Plans that take the likeliest drafts first, whoever they belong to.
        order = np.argsort(-gains[owners, places], kind="stable")
        owners, places = owners[order], places[order]
        passes = np.maximum(np.maximum.accumulate(places + 1), floors.max())
        shape = Shape(count, floors.sum() + np.arange(1, len(order) + 1), passes, True)
        uneven = (tokens[0] + gains[owners, places].cumsum()) / self.costs.predict(shape, context)
        if uneven.max() <= speeds[best]:
            return even[best]
        return floors + np.bincount(owners[: uneven.argmax() + 1], minlength=count)

    def _probe(self, requests: list[Candidate], lengths: np.ndarray) -> None:
        """While nothing is worth drafting, now and then gives one request one draft."""
        self._undrafted_steps += 1
        if self._undrafted_steps <= self._pause:
            return
        affordable = max(self._undrafted_steps, _SHORTEST_PAUSE) * _CATCH_UP_TOKENS_A_STEP
        ready = [
            index
            for index, request in enumerate(requests)
            if lengths[index] < request.cap and request.behind <= affordable
        ]
        if ready:
            # After a success, stay with that request; otherwise take turns.
            pick = max if self._pause == 0 else min
            index = pick(ready, key=lambda index: requests[index].last_probed)
            lengths[index], requests[index].last_probed = 1, self._steps
            self._undrafted_steps = 0
            self._pause = min(max(2 * self._pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)
