"""Forecasts the tokens per second that one batch would get at any draft lengths."""

from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from math import exp, log1p, prod

from vllm_ascend_spec.speculation.tuner.acceptance import Acceptance, PooledAcceptance, Rates
from vllm_ascend_spec.speculation.tuner.costs import StepCosts
from vllm_ascend_spec.speculation.tuner.steps import StepModel, stopped_after

_STEPS_TO_REPAY_CATCH_UP = 128
_TRAFFIC_MEMORY = 0.995  # The share of its weight that the past keeps at each step.
# So many decode steps are assumed beside those seen, as a burst of prompts has its replies to come.
_STEPS_ASSUMED = 32


@dataclass(slots=True)
class Candidate:
    """What the tuner knows of a request that may get draft tokens."""

    cap: int = 0  # The longest draft that it may get.
    pinned: bool = False  # It always gets its cap.
    missed_tokens: int = 0  # A KV catch-up must read so many before the draft model can draft.
    steps_since_copy: int = _STEPS_TO_REPAY_CATCH_UP  # Since it accepted a confident match.
    chosen_k: int | None = None  # It holds until the tuner next decides.
    last_probed: int = -1  # The number of the last probe that included it.
    acceptance: Acceptance = field(default_factory=Acceptance)  # Of the method's draft tokens.
    # This is set if a lookup or a prediction may replace the method's draft tokens.
    lookup: Acceptance | None = None
    # A request with a prediction is a pool of its own, as one prediction says nothing of another.
    prediction: PooledAcceptance | None = None


class Traffic:
    """Tracks how much prefill comes with the decoding, in sums that decay."""

    def __init__(self) -> None:
        self.prefills_now = False  # The step that is being planned has prompt tokens.
        self._steps = self._prefill_steps = self._tokens = self._prefilled = 0.0

    def count(self, prefilled: int, tokens: int) -> None:
        """Counts a step that read `prefilled` prompt tokens and decoded `tokens`."""
        self._prefilled += prefilled
        if tokens:
            self._steps = self._steps * _TRAFFIC_MEMORY + 1
            self._prefill_steps = self._prefill_steps * _TRAFFIC_MEMORY + (prefilled > 0)
            self._tokens = self._tokens * _TRAFFIC_MEMORY + tokens
            self._prefilled *= _TRAFFIC_MEMORY

    @property
    def always_prefills(self) -> bool:
        """Whether most steps have a prefill, so that waiting for one without is of no use."""
        return self._prefill_steps > 0.75 * (self._steps + _STEPS_ASSUMED)

    def per_token(self, requests: int) -> tuple[float, float]:
        """Returns the chance that a decoded token brings no step with a prefill, and the number of
        prompt tokens for each decoded one."""
        steps = self._steps + _STEPS_ASSUMED
        tokens = self._tokens + _STEPS_ASSUMED * requests
        return (1 - self._prefill_steps / steps) ** (steps / tokens), self._prefilled / tokens


def _curves(rates: Iterable[Rates]) -> list[tuple[float, float]]:
    """Returns each request's `(top, later)`. Of n draft tokens, it can expect
    `top * (1 - later**n)` to be accepted, which is the sum of a geometric series."""
    return [(match * first / (1 - later), later) for match, first, later in rates]


def _any_match(rates: list[Rates], lengths: list[int]) -> tuple[float, int]:
    """Returns the chance that any request has a match, and the batch's draft tokens if one has."""
    offers = [(match, n) for (match, _, _), n in zip(rates, lengths, strict=True) if n]
    chance = max(1 - prod(1 - match for match, _ in offers), 1e-6)
    return chance, round(sum(match * n for match, n in offers) / chance)


class Forecast:
    """The forecast for one decision. It leaves out the target's time for prompt tokens, which no
    draft length changes. Every list has one entry for each request, and times are in seconds."""

    def __init__(
        self,
        costs: StepCosts,
        shapes: StepModel,
        traffic: Traffic,
        requests: Sequence[Candidate],
        rates: list[Rates],
        lookup_rates: list[Rates] | None,
        context: int,
    ) -> None:
        self.costs = costs
        self.shapes = shapes
        self.traffic = traffic
        self.requests = requests
        self._rates = rates
        self._context = context
        self._count = len(requests)
        self._no_prefill, prompt_tokens = traffic.per_token(self._count)
        # The drafter's time on prompts for each decoded token. Only one that can skip can save it.
        self._prompt_time = costs.read_time(prompt_tokens) if shapes.can_skip_forward else 0.0
        self._missed = [request.missed_tokens for request in requests]
        self._any_missed = any(self._missed)
        # A copy soon resumes after an edit. So a gap is expected to last as long again as it has.
        gap = max((r.steps_since_copy for r in requests if r.missed_tokens), default=0)
        self._steps_to_repay = min(max(gap, 1), _STEPS_TO_REPAY_CATCH_UP)
        self._curves = _curves(rates)
        self._lookup_curves = _curves(lookup_rates or ())
        self.lookup_rates = lookup_rates
        self.draft_steps = shapes.method_k  # The most tokens that the method drafts itself.
        self.plain_time = self.step_time(0, 0, 0)

    def with_draft_steps(self, draft_steps: int | None) -> "Forecast":
        """Returns a copy in which the method drafts at most so many tokens, or with None its k."""
        other = copy(self)
        other.draft_steps = self.shapes.method_k if draft_steps is None else draft_steps
        return other

    def step_time(self, longest: int, total: int, next_k: int, prefills: bool = False) -> float:
        """Returns the time of a step, given as for `StepModel.shape`."""
        method_k = min(next_k, self.draft_steps)
        shape = self.shapes.shape(self._count, longest, total, method_k, prefills)
        return self.costs.predict(shape, self._context, prefills)

    def stopped_step_time(self, longest: int, total: int, draft_steps: int) -> float:
        """Returns the time of a step whose drafter stops early, after so many draft steps."""
        shape = self.shapes.shape(self._count, longest, total, self.shapes.method_k, False)
        return self.costs.predict(stopped_after(shape, draft_steps), self._context)

    def repays_catch_up(self, index: int) -> bool:
        """Tells whether a request's own gain would pay for reading the tokens that it missed."""
        if not self.draft_steps or (self.lookup_rates and self.lookup_rates[index][0] > 0.5):
            return True  # Its lookup drafts must not wait for that.
        match, first, _ = self._rates[index]
        saved = match * first * self.plain_time / self._count
        return self.costs.read_time(self._missed[index]) <= saved * _STEPS_TO_REPAY_CATCH_UP

    def speed(self, lengths: list[int]) -> float:
        """Returns the batch's tokens per second at these draft lengths.

        It takes the geometric mean of the acceptance lengths. A request that gains more ends sooner
        and leaves the batch to those that gain less, so the arithmetic mean promises too much.
        """
        next_k = max(lengths)
        tokens = float(self._count)
        if next_k:
            tokens *= exp(sum(map(log1p, self._expected_accepted(lengths))) / tokens)
        prefill_chance = 1 - self._no_prefill**tokens
        seconds = 0.0
        for chance, longest, total in self._possible_steps(lengths):
            time = self.step_time(longest, total, next_k)
            if prefill_chance > 0.01:
                time += prefill_chance * (self.step_time(longest, total, next_k, True) - time)
            seconds += chance * time
        # A drafter reads each prompt once, either in its prefill or in a KV catch-up.
        if next_k and self.draft_steps:
            seconds += max(
                self._prompt_time * tokens, self.catch_up_time(lengths) / self._steps_to_repay
            )
        return tokens / seconds

    def _expected_accepted(self, lengths: list[int]) -> list[float]:
        """Returns how many draft tokens each request can expect to be accepted."""
        if not self.lookup_rates:
            curves = zip(self._curves, lengths, strict=True)
            return [top * (1 - later**n) for (top, later), n in curves]
        # The method's tokens count only where there is no confident match.
        both = zip(self._curves, self._lookup_curves, self.lookup_rates, lengths, strict=True)
        return [
            (1 - confident) * top * (1 - later ** min(n, self.draft_steps))
            + lookup_top * (1 - lookup_later**n)
            for (top, later), (lookup_top, lookup_later), (confident, _, _), n in both
        ]

    def _possible_steps(self, lengths: list[int]) -> list[tuple[float, int, int]]:
        """Returns what the next step may verify, as (chance, longest draft, all draft tokens)."""
        k = max(lengths)
        if not k or not self.shapes.trims_missing_rows:
            return [(1, k, sum(lengths))]
        # A request with no match takes no rows for draft tokens.
        method_lengths = [min(n, self.draft_steps) for n in lengths]
        match, method_total = _any_match(self._rates, method_lengths)
        steps = [(match, max(method_lengths), method_total), (1 - match, 0, 0)]
        if not self.lookup_rates:
            return steps
        confident, lookup_total = _any_match(self.lookup_rates, lengths)
        # Beside the lookup drafts, the other requests still have the method's.
        others = match * method_total * (1 - lookup_total / sum(lengths))
        no_lookup = [(chance * (1 - confident), longest, total) for chance, longest, total in steps]
        return [(confident, k, lookup_total + round(others)), *no_lookup]

    def catch_up_time(self, lengths: list[int]) -> float:
        """Returns the time of the KV catch-up that drafting at these lengths needs first."""
        if not self._any_missed or not self.draft_steps:
            return 0.0
        missed = sum([tokens for tokens, n in zip(self._missed, lengths, strict=True) if n])
        return self.costs.catch_up_time(missed, self.plain_time)

    def uneven_lengths(self, floors: list[int], caps: list[int]) -> Iterator[list[int]]:
        """Yields lengths with ever more draft tokens, adding the most useful first, whichever
        request it belongs to. The totals grow by about a quarter, which keeps the search short."""
        gains = []  # What a token adds to its request's acceptance length, relatively and per row.
        for index, (top, later) in enumerate(self._curves):
            match = self._rates[index][0]
            if self.lookup_rates and self._lookup_curves[index][0] > top:
                top, later = self._lookup_curves[index]
                match = self.lookup_rates[index][0]
            rows = max(match, 1e-6) if self.shapes.trims_missing_rows else 1
            for position in range(floors[index], caps[index]):
                left = top * later**position  # What this token and all later ones would add.
                gains.append((left * (1 - later) / (1 + top - left) / rows, index))
        lengths = list(floors)
        due = 1
        for count, (_, index) in enumerate(sorted(gains, reverse=True), 1):
            lengths[index] += 1
            if count == due:
                due += 1 + count // 4
                yield list(lengths)
