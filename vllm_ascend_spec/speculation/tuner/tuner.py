"""Chooses the draft lengths, for the most tokens a second.

It decides every few steps, or sooner when the batch changes. A step between only looks them up.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import cycle
from typing import NamedTuple

from vllm_ascend_spec.speculation.tuner.acceptance import Overall, Rates
from vllm_ascend_spec.speculation.tuner.costs import StepCosts
from vllm_ascend_spec.speculation.tuner.exploration import Trial, Trials
from vllm_ascend_spec.speculation.tuner.forecast import Candidate, Forecast, Traffic
from vllm_ascend_spec.speculation.tuner.ramp import Ramp
from vllm_ascend_spec.speculation.tuner.steps import StepModel, Work

# Twice as many in a large batch, and twice again while the same drafts keep winning.
_STEPS_A_DECISION, _LARGE_BATCH = 8, 9
_STEPS_A_DECISION_ON_THE_RAMP = 2
_MAX_UNREAD = 64
_NO_COPIES = (0.0, 0.0, 0.0)
_FIRST_OFFERS = 4  # are probes, so that no whole batch pays for a mere hope
_MARGIN, _UNTIMED_MARGIN = 1.02, 1.1  # by which drafting has to beat plain steps
_MARGIN_OF_PASSES = 1.005


class Outcome(NamedTuple):
    """What one output tells."""

    work: Work
    requests: int  # that decoded
    tokens: int  # that they were delivered
    timed: Work | None  # the step that took the seconds, which may be a later one
    seconds: float


class LengthTuner:
    def __init__(
        self,
        lengths: list[int],
        shapes: StepModel,
        blurred: bool,
        report_speed: Callable[[float, float], None],
    ) -> None:
        """`report_speed` takes a step's estimated seconds, and plain decoding's for its tokens."""
        self._dictated: Iterator[int] | None = None
        self._dictates_by_request = False
        self.costs, self.traffic, self.overall = StepCosts(blurred), Traffic(), Overall()
        self.passes: int = shapes.method_k  # the most drafts of the method's own
        self._lookups, self._copy_offers = Overall(), 0
        self.changes = 0  # since the last decision: requests that came or went, and the like
        self.decisions = 0
        self._lengths, self.shapes, self._report = lengths, shapes, report_speed
        self._unread: list[Outcome] = []
        steps_to_time = 5 if blurred else 3
        self._ramp, self._trials = Ramp(steps_to_time), Trials(steps_to_time)
        self._steps = self._decided = self._due = self._count = 0
        self._level = 0  # for a request that comes before the next decision

    def note(self, outcome: Outcome) -> None:
        self._unread.append(outcome)
        self._report_speed(outcome)
        if len(self._unread) > _MAX_UNREAD:  # for now, the length is fixed
            self._read_costs()
        if self._trials.probing and outcome.tokens > outcome.requests:
            self._trials.note_success()
            self._due = 0

    def _report_speed(self, outcome: Outcome) -> None:
        """At once, so that a step counts in the same window of the metrics as its drafts."""
        work, requests, costs = outcome.work, outcome.requests, self.costs
        if requests and costs.fits and not work.prefilled:
            # Both from the fit, so that a pause of the machine is not blamed on speculation.
            plain = costs.predict(self.shapes.shape(requests, 0, 0, 0, False), work.context)
            taken = costs.predict(work.shape, work.context) + costs.waking(work.caught_up, plain)
            self._report(taken, plain * outcome.tokens / requests)

    def _read_costs(self) -> list[Outcome]:
        """Of several steps at once, which finds the processor's caches warm."""
        outcomes, self._unread = self._unread, []
        for work, _, tokens, timed, seconds in outcomes:
            self.traffic.count(work.prefilled, tokens)
            if timed is None or seconds <= 0:
                self.costs.interrupt()
            else:
                self.costs.record(timed, seconds)
        return outcomes

    def _learn(self) -> None:
        costs, climbed = self.costs, False
        for _, _, _, timed, _ in self._read_costs():
            if timed and timed.longest is not None:
                # A prefill hides what drafts cost, so it counts only where there is little else.
                weight = 0.25 * self.traffic.always_prefills if timed.prefilled else 1
                climbed |= self._ramp.climb(timed.requests, timed.longest, weight)
        if climbed:
            costs.fit()

    def dictate(self, lengths: Sequence[int] | None, by_request: bool = False) -> None:
        """Has each step take the next of these lengths, round and round, or with `by_request` each
        request of each step. A request's cap still holds. None lets the tuner choose again.

        `check`, the tests and the benchmarks use this to reach every length, whatever the clock.
        """
        self._dictated = None if lengths is None else cycle(lengths)
        self._dictates_by_request = by_request

    def choose(self, requests: Sequence[Candidate], context: int) -> list[int]:
        """Returns each request's next draft length. `context` is the sum of their KV lengths."""
        tuned = self._tuned_lengths(requests, context)  # It goes on learning, and costs the same.
        if self._dictated is None:
            return tuned
        self.passes = self.shapes.method_k
        if self._dictates_by_request:
            return [min(next(self._dictated), request.cap) for request in requests]
        length = next(self._dictated)
        return [min(length, request.cap) for request in requests]

    def _tuned_lengths(self, requests: Sequence[Candidate], context: int) -> list[int]:
        self._steps += 1
        count = len(requests)
        self.changes, self._count = self.changes + abs(count - self._count), count
        for request in [request for request in requests if request.wanted is None]:
            # Waking a drafter has a price, so it waits for a decision.
            request.wanted = 0 if request.behind else self._level
            self.changes += count if request.pinned or request.prediction else 1
        if self._steps >= self._due or 4 * self.changes >= count:
            self._decide(requests, context)
        return [r.cap if r.pinned or r.cap < (r.wanted or 0) else r.wanted or 0 for r in requests]

    def _decide(self, requests: Sequence[Candidate], context: int) -> None:
        self._learn()
        elapsed, self._decided, self.changes = self._steps - self._decided, self._steps, 0
        rates = self.overall.update([request.acceptance for request in requests], elapsed)
        copy_rates = self._copy_rates(requests, elapsed)
        floors = [request.cap if request.pinned else 0 for request in requests]
        if self.shapes.keeps_even and (pinned := max(floors)):
            floors = [min(request.cap, pinned) for request in requests]
        lengths, trial, limit = floors, None, self._ramp.limit(len(requests))
        before, self._level, self.passes = self._level, 0, self.shapes.method_k
        if limit and self.costs.fits and floors != [request.cap for request in requests]:
            self._trials.save(elapsed)
            known = (self.costs, self.shapes, self.traffic, requests, rates, copy_rates, context)
            forecast = Forecast(*known)
            if copy_rates and self.shapes.saves_draft_steps and not any(floors):
                forecast = self._with_best_passes(forecast, limit)
            self.passes = forecast.passes
            lengths, trial = self._best(forecast, floors, limit)
        doublings = (len(requests) >= _LARGE_BATCH) + (0 < before == self._level)
        steps = _STEPS_A_DECISION << doublings
        if limit <= max(lengths) < max(request.cap for request in requests) or not limit:
            steps = _STEPS_A_DECISION_ON_THE_RAMP
        if trial:
            lengths, steps, passes = trial
            self.passes = self.passes if passes is None else passes
        if self.shapes.favours_even(len(requests), longest := max(lengths)):
            self._level = longest
        for request, length in zip(requests, lengths, strict=True):
            request.wanted = length
        self._due = self._steps + steps
        self.decisions += 1

    def _copy_rates(self, requests: Sequence[Candidate], steps: int) -> list[Rates] | None:
        if not (copying := [(r.copies, r.prediction) for r in requests if r.copies]):
            return None
        self._copy_offers += sum(copies.offers for copies, _ in copying)
        shared = iter(self._lookups.update([copies for copies, own in copying if not own], steps))
        found = (own.update([copies], steps)[0] if own else next(shared) for copies, own in copying)
        return [next(found) if request.copies else _NO_COPIES for request in requests]

    def _with_best_passes(self, forecast: Forecast, limit: int) -> Forecast:
        """Where copies serve, the method's passes are wasted."""
        caps, most = [request.cap for request in forecast.requests], self.shapes.method_k
        nothing, options = [0] * len(caps), []
        even = [_clip(caps, nothing, n) for n in self._lengths if 0 < n <= limit]
        for passes in (*(n for n in self._lengths if n < most), most):
            option = forecast.with_passes(passes)
            for lengths in even:
                if (longest := max(lengths)) >= passes:
                    options.append((option.speed(lengths), passes, longest))
        if not options:
            return forecast
        # Passes that were never timed look free, so more of them have to promise something.
        enough = max(options)[0] / _MARGIN_OF_PASSES
        fewest = min(passes for speed, passes, _ in options if speed >= enough)
        _, passes, longest = max(option for option in options if option[1] == fewest)
        # Where the method drafts them all, a trial of longer drafts is one of more passes.
        return forecast.with_passes(passes if passes < longest else None)

    def _best(
        self, forecast: Forecast, floors: list[int], limit: int
    ) -> tuple[list[int], Trial | None]:
        """The fastest lengths that the ramp allows, and any trial to make first."""
        if self.overall.offers + self._copy_offers < _FIRST_OFFERS:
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
        margin = _MARGIN if limit > 1 else _UNTIMED_MARGIN
        if self.shapes.trims and forecast.copy_rates and not self._asks_a_model(forecast):
            margin = 1  # a copy that is not found costs nothing
        if fastest is even[0] or speed < speeds[0] * margin:
            return floors, self._trials.probe(forecast, floors, free=False)

        self._level = min(max(even[best]), limit)
        if max(fastest) > limit:
            return _clip(fastest, floors, limit), None
        longer = even[best + 1] if best + 1 < len(even) and max(even[best + 1]) <= limit else None
        shorter = even[best - 1] if best else None
        most = min(self.shapes.method_k, max(fastest))
        more = next((n for n in self._lengths if forecast.passes < n <= most), None)
        return fastest, self._trials.beside(forecast, fastest, longer, shorter, asleep, more)

    def _asks_a_model(self, forecast: Forecast) -> bool:
        return self.shapes.saves_draft_steps and forecast.passes > 0


def _clip(caps: list[int], floors: list[int], length: int) -> list[int]:
    clipped = [cap if cap < length else length for cap in caps]
    return list(map(max, clipped, floors)) if any(floors) else clipped
