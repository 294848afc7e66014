"""Chooses the draft lengths, for the most tokens a second.

It decides every few steps, or sooner when the batch changes. A step between only looks them up.
"""

from collections.abc import Sequence

from vllm_ascend_spec.scheduling.acceptance import Overall
from vllm_ascend_spec.scheduling.costs import StepCosts
from vllm_ascend_spec.scheduling.forecast import Candidate, Forecast, Traffic
from vllm_ascend_spec.scheduling.ramp import Ramp
from vllm_ascend_spec.scheduling.steps import StepShapes, Work
from vllm_ascend_spec.scheduling.trials import Trial, Trials

_STEPS_A_DECISION = 8  # twice that in a larger batch, where it takes longer and matters less
_FIRST_OFFERS = 4  # are probes, so that no whole batch pays for a mere hope
_MARGIN, _UNTIMED_MARGIN = 1.02, 1.1  # by which drafting has to beat plain steps


class LengthTuner:
    def __init__(self, lengths: list[int], shapes: StepShapes, blurred: bool) -> None:
        self.costs, self.traffic, self.overall = StepCosts(blurred), Traffic(), Overall()
        self.changes = 0  # requests that came, went, or began or ceased to match
        self.decisions = 0
        self._lengths, self.shapes = lengths, shapes
        steps_to_time = 5 if blurred else 3
        self._ramp, self._trials = Ramp(steps_to_time), Trials(steps_to_time)
        self._steps = self._decided = self._due = self._count = 0
        self._level = 0  # for a request that comes before the next decision

    def time(self, work: Work | None, seconds: float) -> None:
        if work is None or seconds <= 0:
            self.costs.interrupt()
            return
        self.costs.record(work, seconds)
        # A prefill hides what drafts cost, so it counts only where there is little else.
        weight = 0.25 * self.traffic.always_prefills if work.prefilled else 1
        if work.longest is not None and self._ramp.climb(self._count or 1, work.longest, weight):
            self.costs.fit()
            self._due = 0

    def count(self, work: Work, requests: int, tokens: int) -> None:
        """What a step has delivered to those that decoded."""
        self.traffic.count(work.prefilled, tokens)
        if tokens > requests and self._trials.note_success():
            self._due = 0

    def choose(self, requests: Sequence[Candidate], context: int) -> list[int]:
        self._steps += 1
        count = len(requests)
        self.changes, self._count = self.changes + abs(count - self._count), count
        for request in [request for request in requests if request.wanted is None]:
            # Waking a drafter has a price, so it waits for a decision.
            request.wanted = 0 if request.behind else self._level
            self.changes += count if request.pinned else 1
        if self._steps >= self._due or 4 * self.changes >= count:
            self._decide(requests, context)
        return [r.cap if r.pinned or r.cap < (r.wanted or 0) else r.wanted or 0 for r in requests]

    def _decide(self, requests: Sequence[Candidate], context: int) -> None:
        elapsed, self._decided, self.changes = self._steps - self._decided, self._steps, 0
        rates = self.overall.update([request.acceptance for request in requests], elapsed)
        floors = [request.cap if request.pinned else 0 for request in requests]
        if self.shapes.keeps_even and (pinned := max(floors)):
            floors = [min(request.cap, pinned) for request in requests]
        lengths, steps = floors, _STEPS_A_DECISION * (1 + (len(requests) > _STEPS_A_DECISION))
        self._level = max(floors) * self.shapes.keeps_even
        limit = self._ramp.limit(len(requests))
        if limit and self.costs.fits and floors != [request.cap for request in requests]:
            self._trials.save(elapsed)
            forecast = Forecast(self.costs, self.shapes, self.traffic, requests, rates, context)
            lengths, trial = self._best(forecast, floors, limit)
            lengths, steps = trial or (lengths, steps)
        for request, length in zip(requests, lengths, strict=True):
            request.wanted = length
        self._due = self._steps + steps
        self.decisions += 1

    def _best(
        self, forecast: Forecast, floors: list[int], limit: int
    ) -> tuple[list[int], Trial | None]:
        """The fastest lengths that the ramp allows, and any trial to make first."""
        if self.overall.offers < _FIRST_OFFERS:
            return floors, self._trials.probe(forecast, floors, free=True)
        requests = forecast.requests
        asleep = [
            index
            for index, request in enumerate(requests)
            if request.behind and request.cap > floors[index] and not forecast.repays_waking(index)
        ]
        caps = [request.cap for request in requests]
        for index in asleep:
            caps[index] = floors[index]
        top = max(caps)
        even = [_clip(caps, floors, length) for length in self._lengths if length < top] + [caps]
        speeds = [forecast.speed(lengths) for lengths in even]
        best = speeds.index(speed := max(speeds))
        fastest = even[best]
        if len(requests) > 1 and not self.shapes.favours_even(len(requests), max(*fastest, 1)):
            for lengths in forecast.uneven_lengths(floors, caps):
                if (uneven := forecast.speed(lengths)) > speed:
                    fastest, speed = lengths, uneven
        if speed < speeds[0] * (_MARGIN if limit > 1 else _UNTIMED_MARGIN):
            return floors, self._trials.probe(forecast, floors, free=False)

        self._level = min(max(even[best]), limit)
        if max(fastest) > limit:
            return _clip(fastest, floors, limit), None
        longer = even[best + 1] if best + 1 < len(even) and max(even[best + 1]) <= limit else None
        shorter = even[best - 1] if best else None
        return fastest, self._trials.beside(forecast, fastest, longer, shorter, asleep)


def _clip(caps: list[int], floors: list[int], length: int) -> list[int]:
    clipped = [cap if cap < length else length for cap in caps]
    return list(map(max, clipped, floors)) if any(floors) else clipped
