"""Chooses each step's draft lengths, for the most tokens a second."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from vllm_ascend_spec.scheduling.acceptance import Acceptance
from vllm_ascend_spec.scheduling.costs import Shape, StepCosts

_HOPEFUL = (0.7, 0.8)  # the rates assumed before anything is known
_EXPLORE_EVERY = 24
_WORTH_EXPLORING = 0.8  # of the best plan's predicted speed
# The longest drafts of the first steps at each size of batch. Plain steps measure what speculation
# has to beat, and growing from there keeps a useless drafter cheap to find out. Each limit holds
# until a step has reached it.
_RAMP = (0, 0, 0, 1, 1, 3, 3, 7)
_STEPS_TO_REPAY_CATCHING_UP = 32
_SHORTEST_PAUSE, _LONGEST_PAUSE = 4, 64
# Probes are paid from savings, counted in plain steps, to which every step adds its share.
_PROBING_SHARE = 0.02
_SAVINGS_WHILE_DRAFTING = 1.0  # the most; enough for a quick look after a run of bad luck


@dataclass
class Candidate:
    """A request that may get drafts."""

    cap: int = 0
    pinned: bool = False  # always takes its cap
    behind: int = 0  # tokens that a rested draft model would have to read first
    last_probed: int = -1
    acceptance: Acceptance = field(default_factory=lambda: Acceptance(memory=0.9))


class LengthTuner:
    def __init__(self, lengths: list[int], keeps_even: bool = False) -> None:
        """If it `keeps_even`, only the requests' own caps make their lengths differ."""
        self._keeps_even = keeps_even
        self.costs = StepCosts()
        self._lengths = np.array(lengths)
        self._overall = Acceptance(memory=0.98)
        self._steps = 0
        self._ramps: dict[int, list[int]] = defaultdict(lambda: list(_RAMP))
        self._undrafted_steps = 0
        self._pause = _SHORTEST_PAUSE
        self._savings = _SAVINGS_WHILE_DRAFTING

    def observe(self, request: Candidate, offered: int, accepted: int) -> None:
        request.acceptance.observe(offered, accepted)
        self._overall.observe(offered, accepted)
        if accepted:
            self._pause = 0  # if that was a probe, the next follows at once

    def shape_of(self, lengths: list[int], passes: int, caught_up: int = 0) -> Shape:
        regular = min(lengths) == max(lengths) and lengths[0] in self._lengths
        return Shape(len(lengths), sum(lengths), passes, not regular, caught_up)

    def choose(self, requests: list[Candidate], context: int) -> list[int]:
        self._steps += 1
        caps = np.array([request.cap for request in requests])
        floors = caps * [request.pinned for request in requests]
        if self._keeps_even:
            floors = np.minimum(caps, floors.max())
        if not caps.any():
            return caps.tolist()
        if ramp := self._ramps[len(requests).bit_length()]:
            caps = np.clip(ramp[0], floors, caps)
        lengths = caps
        if self.costs.ready and caps.any():
            lengths = self._fastest_or_probe(requests, floors, caps, context)
        if ramp and lengths.max() == caps.max():
            del ramp[0]
        return lengths.tolist()

    def _fastest_or_probe(
        self, requests: list[Candidate], floors: np.ndarray, caps: np.ndarray, context: int
    ) -> np.ndarray:
        lengths = self._fastest(requests, floors, caps, context)
        self._savings += _PROBING_SHARE
        if (lengths > floors).any():
            self._undrafted_steps = 0
            self._savings = min(self._savings, _SAVINGS_WHILE_DRAFTING)
        else:
            self._probe(requests, lengths, context)
        return lengths

    def _fastest(
        self, requests: list[Candidate], floors: np.ndarray, caps: np.ndarray, context: int
    ) -> np.ndarray:
        count, steps = len(requests), np.arange(caps.max())
        prior = self._overall.rates(_HOPEFUL)
        first, later = np.array([request.acceptance.rates(prior) for request in requests]).T
        gains = first[:, None] * later[:, None] ** steps  # the chance that each draft is kept
        behind = np.array([request.behind for request in requests])
        waking = self.costs.catching_up(behind) / _STEPS_TO_REPAY_CATCHING_UP

        # Plans with one length for everyone.
        even = np.clip(self._lengths[:, None], floors, caps)
        tokens = count + (gains * (steps < even[..., None])).sum(axis=(1, 2))
        longest = even.max(axis=1)
        irregular = (even.min(axis=1) < longest) | (longest != self._lengths)
        seconds = self.costs.predict(Shape(count, even.sum(1), longest, irregular), context)
        speeds = tokens / (seconds + (even > 0) @ waking)
        best = int(speeds.argmax())
        if best and self._steps % _EXPLORE_EVERY == 0:
            # Try the neighbours in turn, so that no estimate of their cost or gain goes stale.
            other = best + (1 if self._steps // _EXPLORE_EVERY % 2 else -1)
            if other < len(even) and speeds[other] >= _WORTH_EXPLORING * speeds[best]:
                return even[other]
        owners, places = np.nonzero((steps >= floors[:, None]) & (steps < caps[:, None]))
        if count == 1 or self._keeps_even or not len(owners):
            return even[best]

        # Plans that take the likeliest drafts first, whoever they belong to.
        order = np.argsort(-gains[owners, places], kind="stable")
        owners, places = owners[order], places[order]
        passes = np.maximum(np.maximum.accumulate(places + 1), floors.max())
        shape = Shape(count, floors.sum() + np.arange(1, len(order) + 1), passes, True)
        seconds = self.costs.predict(shape, context) + (waking[owners] * (places == 0)).cumsum()
        uneven = (tokens[0] + gains[owners, places].cumsum()) / seconds
        if uneven.max() <= speeds[best]:
            return even[best]
        return floors + np.bincount(owners[: uneven.argmax() + 1], minlength=count)

    def _probe(self, requests: list[Candidate], lengths: np.ndarray, context: int) -> None:
        """While nothing is worth drafting, now and then gives one request one draft.

        If lengths are to stay even, that request's neighbours get one too.
        """
        self._undrafted_steps += 1
        if self._undrafted_steps <= self._pause:
            return
        prices = self._probe_prices(requests, lengths, context)
        succeeded = self._pause == 0
        ready = [
            index
            for index, request in enumerate(requests)
            if lengths[index] < request.cap
            # A success is followed up on credit, but a long catch-up never is.
            and prices[index] <= self._savings + succeeded * _SAVINGS_WHILE_DRAFTING
        ]
        if ready:
            # After a success, stay with that request; otherwise take turns.
            pick = max if succeeded else min
            index = pick(ready, key=lambda index: requests[index].last_probed)
            for probed in range(len(requests)) if self._keeps_even else [index]:
                lengths[probed] = max(lengths[probed], min(requests[probed].cap, 1))
                requests[probed].last_probed = self._steps
            self._savings -= prices[index]
            self._undrafted_steps = 0
            self._pause = min(max(2 * self._pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)

    def _probe_prices(
        self, requests: list[Candidate], lengths: np.ndarray, context: int
    ) -> np.ndarray:
        """What one draft for each request would add to this step, as a share of it."""
        without = self.shape_of(lengths.tolist(), lengths.max())
        behind = np.array([request.behind for request in requests])
        count, passes = len(requests), max(without.passes, 1)
        added = count if self._keeps_even else 1
        probing = Shape(count, without.drafts + added, passes, count > added, behind)
        return self.costs.predict(probing, context) / self.costs.predict(without, context) - 1
