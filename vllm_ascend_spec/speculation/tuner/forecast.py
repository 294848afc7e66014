"""The tokens a second that one batch would get, at any draft lengths."""

from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from math import exp, log1p, prod

from vllm_ascend_spec.speculation.tuner.acceptance import Acceptance, Overall, Rates
from vllm_ascend_spec.speculation.tuner.costs import StepCosts
from vllm_ascend_spec.speculation.tuner.steps import StepModel

_STEPS_TO_REPAY_WAKING = 128
_TRAFFIC_MEMORY = 0.995  # the weight that the past keeps at each step
_STEPS_ASSUMED = 32  # of decoding, beside those seen: a burst of prompts has its replies to come


@dataclass(slots=True)
class Candidate:
    """A request that may get drafts."""

    cap: int = 0
    pinned: bool = False  # always takes its cap
    behind: int = 0  # tokens that a rested draft model would have to read first
    wanted: int | None = None  # until the tuner next decides
    last_probed: int = -1
    acceptance: Acceptance = field(default_factory=Acceptance)
    copies: Acceptance | None = None  # if a lookup or a prediction may replace the method's drafts
    prediction: Overall | None = None  # its own, for one says nothing about another


class Traffic:
    """How much prefill comes with the decoding. Sums that fade."""

    def __init__(self) -> None:
        self.prefills_now = False
        self._steps = self._prefill_steps = self._tokens = self._prefilled = 0.0

    def count(self, prefilled: int, tokens: int) -> None:
        self._prefilled += prefilled
        if tokens:
            self._steps = self._steps * _TRAFFIC_MEMORY + 1
            self._prefill_steps = self._prefill_steps * _TRAFFIC_MEMORY + (prefilled > 0)
            self._tokens = self._tokens * _TRAFFIC_MEMORY + tokens
            self._prefilled *= _TRAFFIC_MEMORY

    @property
    def always_prefills(self) -> bool:
        return self._prefill_steps > 0.75 * (self._steps + _STEPS_ASSUMED)

    def for_a_token(self, requests: int) -> tuple[float, float]:
        """The chance that a decoded token brings no step with a prefill, and the prompt tokens."""
        steps, tokens = self._steps + _STEPS_ASSUMED, self._tokens + _STEPS_ASSUMED * requests
        return (1 - self._prefill_steps / steps) ** (steps / tokens), self._prefilled / tokens


def _runs(rates: Iterable[Rates]) -> list[tuple[float, float]]:
    return [(match * first / (1 - later), later) for match, first, later in rates]


def _any_match(rates: list[Rates], lengths: list[int]) -> tuple[float, int]:
    """The chance that some request has drafts, and how many there are then."""
    offers = [(match, n) for (match, _, _), n in zip(rates, lengths, strict=True) if n]
    chance = max(1 - prod(1 - match for match, _ in offers), 1e-6)
    return chance, round(sum(match * n for match, n in offers) / chance)


class Forecast:
    """Leaves out the target's time for prompts, which no length changes."""

    def __init__(
        self,
        costs: StepCosts,
        shapes: StepModel,
        traffic: Traffic,
        requests: Sequence[Candidate],
        rates: list[Rates],
        copy_rates: list[Rates] | None,
        context: int,
    ) -> None:
        self.costs, self.shapes, self.traffic, self.requests = costs, shapes, traffic, requests
        self._rates, self._context, self._count = rates, context, len(requests)
        self._no_prefill, prompt_tokens = traffic.for_a_token(self._count)
        self._reading = costs.reading(prompt_tokens) if shapes.can_skip_forward else 0.0
        self._behind = [request.behind for request in requests]
        self._any_behind = any(self._behind)
        # The drafts kept of n are top * (1 - later**n).
        self._runs, self._copy_runs = _runs(rates), _runs(copy_rates or ())
        self.copy_rates = copy_rates
        self.passes = shapes.method_k  # the most drafts of the method's own
        self.plain = self.step(0, 0, 0)

    def with_passes(self, passes: int | None) -> "Forecast":
        """None is the most that the method can draft."""
        other = copy(self)
        other.passes = self.shapes.method_k if passes is None else passes
        return other

    def step(self, most: int, drafts: int, wanted: int, prefills: bool = False) -> float:
        shape = self.shapes.shape(self._count, most, drafts, min(wanted, self.passes), prefills)
        return self.costs.predict(shape, self._context, prefills)

    def repays_waking(self, index: int) -> bool:
        """Whether this request's own gain would pay for its own tokens."""
        if not self.passes or (self.copy_rates and self.copy_rates[index][0] > 0.5):
            return True  # its copies must not wait for that
        match, first, _ = self._rates[index]
        saved = match * first * self.plain / self._count
        return self.costs.reading(self._behind[index]) <= saved * _STEPS_TO_REPAY_WAKING

    def speed(self, lengths: list[int]) -> float:
        """By the geometric mean of the requests' yields. A request that gains more ends sooner and
        leaves the batch to those that gain less, so the plain mean promises too much."""
        most, tokens = max(lengths), float(self._count)
        if most:
            tokens *= exp(sum(map(log1p, self._kept(lengths))) / tokens)
        prefills, seconds = 1 - self._no_prefill**tokens, 0.0
        for chance, longest, drafts in self._outcomes(lengths):
            alone = self.step(longest, drafts, most)
            if prefills > 0.01:
                alone += prefills * (self.step(longest, drafts, most, True) - alone)
            seconds += chance * alone
        if most and self.passes:  # a drafter reads each prompt, in its prefill or when it wakes
            seconds += max(self._reading * tokens, self.waking(lengths) / _STEPS_TO_REPAY_WAKING)
        return tokens / seconds

    def _kept(self, lengths: list[int]) -> list[float]:
        """The drafts that each request can expect to keep."""
        if not self.copy_rates:
            runs = zip(self._runs, lengths, strict=True)
            return [top * (1 - later**n) for (top, later), n in runs]
        both = zip(self._runs, self._copy_runs, self.copy_rates, lengths, strict=True)
        return [
            (1 - copies) * top * (1 - later ** min(n, self.passes)) + copy_top * (1 - copy_later**n)
            for (top, later), (copy_top, copy_later), (copies, _, _), n in both
        ]

    def _outcomes(self, lengths: list[int]) -> list[tuple[float, int, int]]:
        """What the next step may verify: a chance, the longest draft, and all drafts."""
        most = max(lengths)
        if not most or not self.shapes.trims:
            return [(1, most, sum(lengths))]
        # A request with no match takes no rows.
        own = [min(n, self.passes) for n in lengths]
        matches, drafts = _any_match(self._rates, own)
        outcomes = [(matches, max(own), drafts), (1 - matches, 0, 0)]
        if not self.copy_rates:
            return outcomes
        copies, copied = _any_match(self.copy_rates, lengths)
        others = matches * drafts * (1 - copied / sum(lengths))
        uncopied = [(chance * (1 - copies), longest, rows) for chance, longest, rows in outcomes]
        return [(copies, most, copied + round(others)), *uncopied]

    def waking(self, lengths: list[int]) -> float:
        if not self._any_behind or not self.passes:
            return 0.0
        missed = sum([behind for behind, n in zip(self._behind, lengths, strict=True) if n])
        return self.costs.waking(missed, self.plain)

    def uneven_lengths(self, floors: list[int], caps: list[int]) -> Iterator[list[int]]:
        """Lengths with ever more drafts, the most useful first, whoever they belong to."""
        gains = []  # for a row, as a share of its request's yield
        for index, (top, later) in enumerate(self._runs):
            matches = self._rates[index][0]
            if self.copy_rates and self._copy_runs[index][0] > top:
                (top, later), matches = self._copy_runs[index], self.copy_rates[index][0]
            rows = max(matches, 1e-6) if self.shapes.trims else 1
            for place in range(floors[index], caps[index]):
                left = top * later**place
                gains.append((left * (1 - later) / (1 + top - left) / rows, index))
        lengths, due = list(floors), 1
        for count, (_, index) in enumerate(sorted(gains, reverse=True), 1):
            lengths[index] += 1
            if count == due:
                due += 1 + count // 4
                yield list(lengths)
