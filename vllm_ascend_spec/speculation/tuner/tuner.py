"""Chooses the draft lengths that give the most tokens per second.

The tuner decides every few steps, or sooner when the batch changes, and the steps in between reuse
its lengths. A decision updates the estimates, forecasts the speed at each candidate, and takes the
fastest that the ramp allows, unless an exploration is due.

A request's length lies between its *floor* and its cap. The floor is 0 unless a request is pinned.
Lengths are *even* if all requests have the same one, as far as their floors and caps allow.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import cycle
from typing import NamedTuple

from vllm_ascend_spec.speculation.tuner.acceptance import PooledAcceptance, Rates
from vllm_ascend_spec.speculation.tuner.costs import StepCosts
from vllm_ascend_spec.speculation.tuner.exploration import Exploration, Explorer
from vllm_ascend_spec.speculation.tuner.forecast import Candidate, Forecast, Traffic
from vllm_ascend_spec.speculation.tuner.prices import (
    NO_PRICES,
    Prices,
    beside_a_prefill,
    drafter_thresholds,
    row_prices,
)
from vllm_ascend_spec.speculation.tuner.ramp import Ramp
from vllm_ascend_spec.speculation.tuner.sources import SourceRecords
from vllm_ascend_spec.speculation.tuner.steps import StepModel, Timing, Work

# The interval doubles in a large batch, and again while the same length keeps winning.
_STEPS_PER_DECISION = 8
_LARGE_BATCH = 9
_STEPS_PER_DECISION_ON_THE_RAMP = 2
_MAX_UNREAD = 64
_NO_LOOKUP_RATES = (0.0, 0.0, 0.0)
_FIRST_OFFERS = 4  # So many are made as probes, so that no whole batch pays for a mere hope.
# Drafting has to beat plain steps by this factor, or by the second until some has been timed.
_MARGIN, _UNTIMED_MARGIN = 1.02, 1.1
# Where the workers trim, a lookup costs only its search. If that is over this share of a step, and
# so many steps have gained nothing, it searches only in one step of so many.
_DEAR_SEARCH, _FRUITLESS_STEPS, _STEPS_PER_SEARCH = 0.005, 24, 4
_STEPS_FOR_A_PROMPT = 8  # After a new prompt, it searches in at least so many steps in a row.
_DRAFT_STEPS_MARGIN = 1.005  # More draft steps have to beat fewer by this factor.


class Outcome(NamedTuple):
    """What one step's output tells the tuner."""

    work: Work
    requests: int  # The requests that decoded.
    tokens: int  # The tokens that were delivered to them.
    seconds: float  # It is 0 if the step went by untimed.
    copied: int = 0  # Those of the tokens that were accepted from a source beside the method.


class LengthTuner:
    def __init__(
        self,
        lengths: list[int],
        shapes: StepModel,
        steps_overlap: bool,
        report_speed: Callable[[float, float], None],
    ) -> None:
        """`lengths` are those that a whole batch may take, in rising order. `StepCosts` explains
        `steps_overlap`. `report_speed` is given each step's estimated seconds, and those that plain
        decoding would need for the same tokens."""
        self._lengths = lengths
        self.shapes = shapes
        self._report = report_speed
        self._dictated: Iterator[int] | None = None
        self._dictates_by_request = False

        self.costs = StepCosts(steps_overlap)
        self.traffic = Traffic()
        self._prices = NO_PRICES
        self._search_is_dear = False
        self.forget_acceptance()
        self._unread: list[Outcome] = []
        steps_to_time = 5 if steps_overlap else 3
        self._ramp = Ramp(steps_to_time)
        self._explorer = Explorer(steps_to_time)

        self.draft_steps: int = shapes.method_k  # The most tokens that the method drafts itself.
        self._default_k = 0  # A request that arrives before the next decision gets this length.
        # This counts requests that came or went since the last decision, and other such news. The
        # tuner decides early when it reaches a quarter of the batch.
        self.changes = 0
        self.decisions = 0
        self._steps = self._decided_at = self._decision_due = 0
        self._batch_size = 0

    def forget_acceptance(self) -> None:
        """Starts again from the first guesses at acceptance. What steps cost is kept."""
        self.records = SourceRecords(self.shapes.has_a_drafter)
        self.method_acceptance = PooledAcceptance()
        self._lookup_acceptance = PooledAcceptance()
        self._lookup_offers = 0  # This includes the offers of predictions.
        self._fruitless_steps = 0  # Since a draft token was last accepted.
        self._decision_due = 0

    def start_from(self, timings: Sequence[Timing]) -> None:
        """Takes in the steps that were timed at start-up, if any were."""
        if timings:
            self.costs.start_from(timings)
            self._ramp.timed_rows = max(work.shape[0].rows for work, _ in timings)

    def note(self, outcome: Outcome) -> None:
        """Takes in a step's outcome. Most of the learning waits for the next decision."""
        self._unread.append(outcome)
        self._report_speed(outcome)
        self.records.end_step()
        self._fruitless_steps = (self._fruitless_steps + 1) * (outcome.tokens == outcome.requests)
        if outcome.work.prefilled:
            self._fruitless_steps = min(
                self._fruitless_steps, _FRUITLESS_STEPS - _STEPS_FOR_A_PROMPT
            )
        if len(self._unread) > _MAX_UNREAD:  # No decisions are made while the length is fixed.
            self._read_costs()
        # Where the workers trim, copies are always on, so they are no success of a probe.
        probed = outcome.tokens - outcome.copied * self.shapes.trims_missing_rows
        if self._explorer.probing and probed > outcome.requests:
            self._explorer.note_success()
            self._decision_due = 0

    def _report_speed(self, outcome: Outcome) -> None:
        """Reports at once, so that a step is in the same window of the metrics as its tokens."""
        work, requests = outcome.work, outcome.requests
        costs = self.costs
        if requests and costs.fits and not work.prefilled:
            # Both times come from the fit, so a pause of the machine is not blamed on speculation.
            plain = costs.predict(self.shapes.shape(requests, 0, 0, 0, False), work.context)
            taken = costs.predict(work.shape, work.context)
            taken += costs.catch_up_time(work.caught_up, plain)
            self._report(taken, plain * outcome.tokens / requests)

    def _read_costs(self) -> list[Outcome]:
        """Records the unread outcomes, and returns them. Reading several at once is faster, because
        the processor's caches stay warm."""
        outcomes, self._unread = self._unread, []
        self.costs.uses_startup = not self.traffic.always_prefills
        for work, _, tokens, seconds, _ in outcomes:
            self.traffic.count(work.prefilled, tokens)
            if seconds <= 0:
                self.costs.interrupt()
            else:
                self.costs.record(work, seconds)
        return outcomes

    def _learn_costs(self) -> None:
        climbed = False
        for timed, _, _, seconds, _ in self._read_costs():
            if seconds > 0 and timed.longest is not None:
                # A prefill hides what drafting costs, so it counts only where there is little else.
                weight = 0.25 * self.traffic.always_prefills if timed.prefilled else 1
                climbed |= self._ramp.climb(timed.requests, timed.longest, weight)
        if climbed:
            self.costs.fit()

    def retire(self, request: Candidate) -> None:
        """Learns what a finished request has shown since the last decision. Where replies are
        short, that is all there is to learn from."""
        if request.acceptance.offers:
            self.method_acceptance.update([request.acceptance], steps=0)
        if request.lookup and request.lookup.offers:
            self._lookup_offers += request.lookup.offers
            if not request.prediction:
                self._lookup_acceptance.update([request.lookup], steps=0)

    def dictate(self, lengths: Sequence[int] | None, by_request: bool = False) -> None:
        """Has each step take the next of these lengths in a cycle, or with `by_request` each
        request of each step. A request's cap still holds. None lets the tuner choose again.

        `check`, the tests and the benchmarks use this to reach every length, whatever the clock.
        """
        self._dictated = None if lengths is None else cycle(lengths)
        self._dictates_by_request = by_request

    def choose(self, requests: Sequence[Candidate], context: int) -> list[int]:
        """Returns each request's next draft length. `context` is the sum of their KV lengths."""
        # Under dictated lengths too, the tuner goes on learning and takes its usual time.
        tuned = self._tuned_lengths(requests, context)
        if self._dictated is None:
            return tuned
        self.draft_steps = self.shapes.method_k
        if self._dictates_by_request:
            return [min(next(self._dictated), request.cap) for request in requests]
        length = next(self._dictated)
        return [min(length, request.cap) for request in requests]

    def prices(self) -> Prices:
        """Returns what the workers need beside the lengths that were last chosen."""
        if self._dictated is not None:
            return NO_PRICES
        prices = self._prices._replace(chances=self.records.chances)
        if self._skips_search:
            prices = prices._replace(copy_room=0)
        if prices.of_rows and self.traffic.prefills_now:
            return prices._replace(of_rows=beside_a_prefill(prices.of_rows))
        return prices

    @property
    def _skips_search(self) -> bool:
        is_fruitless = self._search_is_dear and self._fruitless_steps >= _FRUITLESS_STEPS
        return is_fruitless and self._steps % _STEPS_PER_SEARCH > 0

    def _tuned_lengths(self, requests: Sequence[Candidate], context: int) -> list[int]:
        self._steps += 1
        count = len(requests)
        self.changes += abs(count - self._batch_size)
        self._batch_size = count
        for request in [request for request in requests if request.chosen_k is None]:
            # A KV catch-up has a price, so a new request that needs one waits for a decision.
            request.chosen_k = 0 if request.missed_tokens else self._default_k
            self.changes += count if request.pinned or request.prediction else 1
        if self._steps >= self._decision_due or 4 * self.changes >= count:
            self._decide(requests, context)
        if self._skips_search:
            return [0] * count
        return [
            r.cap if r.pinned or r.cap < (r.chosen_k or 0) else r.chosen_k or 0 for r in requests
        ]

    def _decide(self, requests: Sequence[Candidate], context: int) -> None:
        """Sets each request's `chosen_k`, the draft steps, and when to decide again."""
        self._learn_costs()
        elapsed = self._steps - self._decided_at
        self._decided_at = self._steps
        self.changes = 0
        rates = self.method_acceptance.update([request.acceptance for request in requests], elapsed)
        lookup_rates = self._lookup_rates(requests, elapsed)

        floors = [request.cap if request.pinned else 0 for request in requests]
        if self.shapes.keeps_even and (pinned_k := max(floors)):
            floors = [min(request.cap, pinned_k) for request in requests]
        lengths = floors
        exploration = None
        limit = self._ramp.limit(len(requests))
        last_k, self._default_k = self._default_k, 0
        self.draft_steps = self.shapes.method_k
        self._prices, self._search_is_dear = NO_PRICES, False
        if limit and self.costs.fits and floors != [request.cap for request in requests]:
            self._explorer.add_budget(elapsed)
            forecast = Forecast(
                self.costs, self.shapes, self.traffic, requests, rates, lookup_rates, context
            )
            if lookup_rates and self.shapes.saves_draft_steps and not any(floors):
                forecast = self._with_best_draft_steps(forecast, limit)
            self.draft_steps = forecast.draft_steps
            if self.shapes.trims_missing_rows and not any(floors):
                lengths, exploration = self._lengths_to_trim(forecast, limit)
            else:
                lengths, exploration = self._best_lengths(forecast, floors, limit)

        doublings = (len(requests) >= _LARGE_BATCH) + (0 < last_k == self._default_k)
        steps = _STEPS_PER_DECISION << doublings
        if limit <= max(lengths) < max(request.cap for request in requests) or not limit:
            steps = _STEPS_PER_DECISION_ON_THE_RAMP
        if any(lengths) and self.shapes.has_a_drafter:
            # Being wrong about a drafter is costly, so it is trusted only as long as it is known.
            known = int(self.method_acceptance.offers + self._lookup_offers) // len(requests)
            steps = min(steps, max(known, _STEPS_PER_DECISION_ON_THE_RAMP))
        if exploration:
            lengths, steps, draft_steps = exploration
            self.draft_steps = self.draft_steps if draft_steps is None else draft_steps
        if self.shapes.favours_even(len(requests), longest := max(lengths)):
            self._default_k = longest
        for request, length in zip(requests, lengths, strict=True):
            request.chosen_k = length
        self._decision_due = self._steps + steps
        self.decisions += 1

    def _lookup_rates(self, requests: Sequence[Candidate], steps: int) -> list[Rates] | None:
        """Updates and returns each request's rates of lookup drafts, or None if none has any."""
        if not (sources := [(r.lookup, r.prediction) for r in requests if r.lookup]):
            return None
        self._lookup_offers += sum(counts.offers for counts, _ in sources)
        unpredicted = [counts for counts, own_pool in sources if not own_pool]
        shared = iter(self._lookup_acceptance.update(unpredicted, steps))
        rates = (
            own_pool.update([counts], steps)[0] if own_pool else next(shared)
            for counts, own_pool in sources
        )
        return [next(rates) if request.lookup else _NO_LOOKUP_RATES for request in requests]

    def _with_best_draft_steps(self, forecast: Forecast, limit: int) -> Forecast:
        """Returns the forecast at the best number of draft steps. The method's work is wasted
        wherever a lookup draft replaces its tokens."""
        caps = [request.cap for request in forecast.requests]
        method_k = self.shapes.method_k
        zeros = [0] * len(caps)
        options = []  # (speed, draft steps, longest draft)
        even = [_even_lengths(caps, zeros, n) for n in self._lengths if 0 < n <= limit]
        for draft_steps in (*(n for n in self._lengths if n < method_k), method_k):
            option = forecast.with_draft_steps(draft_steps)
            for lengths in even:
                if (longest := max(lengths)) >= draft_steps:
                    options.append((option.speed(lengths), draft_steps, longest))
        if not options:
            return forecast
        # Draft steps that were never timed look free, so more of them have to promise a gain.
        enough = max(options)[0] / _DRAFT_STEPS_MARGIN
        fewest = min(draft_steps for speed, draft_steps, _ in options if speed >= enough)
        _, draft_steps, longest = max(option for option in options if option[1] == fewest)
        # If the method drafts the whole length, exploring a longer one must add draft steps too.
        return forecast.with_draft_steps(draft_steps if draft_steps < longest else None)

    def _lengths_to_trim(
        self, forecast: Forecast, limit: int
    ) -> tuple[list[int], Exploration | None]:
        """Like `_best_lengths`, for workers that cut each draft to what is worth verifying. It also
        sets the prices that they go by."""
        caps = [request.cap for request in forecast.requests]
        zeros = [0] * len(caps)
        room = min(max(caps), limit)
        if not self.shapes.has_a_drafter:
            self._default_k = room
            search = forecast.step_time(0, 0, room) / forecast.plain_time - 1
            # A prediction or a grammar may have tokens at any moment, however long it had none.
            is_all_search = not any(request.prediction for request in forecast.requests)
            self._search_is_dear = is_all_search and search > _DEAR_SEARCH
            self._prices = Prices(of_rows=row_prices(forecast, room, room), copy_room=room)
            return _even_lengths(caps, zeros, room), None

        lengths, exploration = self._best_lengths(forecast, zeros, limit)
        draft_steps = min(max(lengths), forecast.draft_steps)
        prices = Prices(of_rows=row_prices(forecast, room, draft_steps), copy_room=room)
        if draft_steps and self.shapes.stops_when_unsure and not exploration:
            min_chance, to_draft = drafter_thresholds(forecast, lengths)
            prices = prices._replace(min_chance=min_chance, min_chance_to_draft=to_draft)
            self.draft_steps = self._default_k = min(self.shapes.method_k, room)
            pairs = zip(caps, lengths, strict=True)
            lengths = [min(cap, self.draft_steps) if length else 0 for cap, length in pairs]
        self._prices = prices
        return lengths, exploration

    def _best_lengths(
        self, forecast: Forecast, floors: list[int], limit: int
    ) -> tuple[list[int], Exploration | None]:
        """Returns the fastest lengths that the ramp allows, and any exploration that is due."""
        requests = forecast.requests
        # With costs from start-up, one request risks little, and a prediction is more than a hope.
        is_bold = self._ramp.timed_rows and len(requests) == 1
        is_bold = is_bold or any(request.prediction for request in requests)
        if not is_bold and self.method_acceptance.offers + self._lookup_offers < _FIRST_OFFERS:
            return floors, self._explorer.probe(forecast, floors, free=True)
        left_behind = [
            index
            for index, request in enumerate(requests)
            if request.missed_tokens
            and request.cap > floors[index]
            and not forecast.repays_catch_up(index)
        ]
        caps = [request.cap for request in requests]
        for index in left_behind:
            caps[index] = floors[index]

        # The first of the even candidates is the floors, which is plain decoding if none is pinned.
        max_cap = max(caps)
        even = [_even_lengths(caps, floors, k) for k in self._lengths if k < max_cap] + [caps]
        speeds = [forecast.speed(lengths) for lengths in even]
        speed = max(speeds)
        best = speeds.index(speed)
        fastest = even[best]
        if len(requests) > 1 and not self.shapes.favours_even(len(requests), max(*fastest, 1)):
            for lengths in forecast.uneven_lengths(floors, caps):
                if (uneven_speed := forecast.speed(lengths)) > speed:
                    fastest, speed = lengths, uneven_speed
        margin = _MARGIN if limit > 1 else _UNTIMED_MARGIN
        # Where the workers trim, copies are verified whatever the lengths here.
        only_copies = self.shapes.trims_missing_rows and not forecast.draft_steps
        if fastest is even[0] or speed < speeds[0] * margin or only_copies:
            return floors, self._explorer.probe(forecast, floors, free=False)

        self._default_k = min(max(even[best]), limit)
        if max(fastest) > limit:
            return _even_lengths(fastest, floors, limit), None
        longer = even[best + 1] if best + 1 < len(even) and max(even[best + 1]) <= limit else None
        shorter = even[best - 1] if best else None
        max_steps = min(self.shapes.method_k, max(fastest))
        more_steps = next((n for n in self._lengths if forecast.draft_steps < n <= max_steps), None)
        if self.shapes.stops_when_unsure:  # Its drafts take every length by themselves.
            longer = shorter = more_steps = None
        return fastest, self._explorer.try_alternative(
            forecast, fastest, longer, shorter, left_behind, more_steps
        )


def _even_lengths(caps: list[int], floors: list[int], length: int) -> list[int]:
    """Returns `length` for each request, clipped to its cap and its floor."""
    clipped = [cap if cap < length else length for cap in caps]
    return list(map(max, clipped, floors)) if any(floors) else clipped
