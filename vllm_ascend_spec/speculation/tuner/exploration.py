"""Spends a small share of the time on lengths that do not look best, so no estimate goes stale.

Each step adds to a budget, from which an exploration pays the time that it is expected to lose.
Prices and the budget are in units of a plain step.
"""

from collections.abc import Sequence
from typing import NamedTuple

from vllm_ascend_spec.speculation.tuner.forecast import Forecast

_BUDGET_PER_STEP = 0.01
_FOLLOW_UP_CREDIT = 3.0  # The probe after a successful one may overdraw the budget by so much.
# These hold whatever the forecast says, because a rare step's cost is the least well known.
_MIN_PROBE_PRICE = 0.08
_MIN_ALTERNATIVE_PRICE = 0.4
_MIN_CATCH_UP_PRICE = 0.6
_MAX_PROBE_STEPS = 4


class Exploration(NamedTuple):
    """Draft lengths that replace the best ones for a few steps."""

    lengths: list[int]
    steps: int
    draft_steps: int | None = None  # None keeps the forecast's.


class Explorer:
    def __init__(self, steps_to_time: int) -> None:
        """`steps_to_time` is how many steps of one shape it takes to measure that shape."""
        self._steps_to_time = steps_to_time
        self._budget = 0.0
        self._turn = 0  # The alternative that is next.
        self._probes = 0
        self.probing = False  # A probe has begun, and none of its tokens has been accepted yet.
        self._follows_up = False  # The last probe succeeded.

    def add_budget(self, steps: int) -> None:
        self._budget += _BUDGET_PER_STEP * steps

    def note_success(self) -> None:
        """Notes that a probe's draft token was accepted."""
        self.probing = False
        self._follows_up = True

    def try_alternative(
        self,
        forecast: Forecast,
        fastest: list[int],
        longer: list[int] | None,
        shorter: list[int] | None,
        left_behind: list[int],
        more_draft_steps: int | None,
    ) -> Exploration | None:
        """Explores while drafting pays. Returns None if the budget does not allow it yet.

        These alternatives to `fastest` take turns:

        - the next `longer` lengths, and the next `shorter` ones;
        - a KV catch-up for one of the requests `left_behind`. It is too expensive for that request
          alone, but others may share its prefix;
        - `more_draft_steps` of the method, where lookup drafts have led to fewer.
        """
        self.probing = self._follows_up = False
        choices = (longer, shorter, left_behind, more_draft_steps)
        if self._budget < _MIN_ALTERNATIVE_PRICE or not any(choices):
            return None
        while not choices[self._turn]:
            self._turn = (self._turn + 1) % len(choices)
        speed = forecast.speed(fastest)
        draft_steps: int | None = None
        if lengths := (longer, shorter, None, None)[self._turn]:
            price = self._steps_to_time * (1 - forecast.speed(lengths) / speed)
        elif choices[self._turn] is left_behind:
            lengths = list(fastest)
            requests = forecast.requests
            index = min(left_behind, key=lambda index: requests[index].missed_tokens)
            lengths[index] = min(max(fastest), requests[index].cap)
            price = forecast.catch_up_time(lengths) / forecast.plain_time
        else:
            lengths = fastest
            draft_steps = more_draft_steps
            other = forecast.with_draft_steps(more_draft_steps)
            price = self._steps_to_time * (1 - other.speed(lengths) / speed)
            price += other.catch_up_time(lengths) / forecast.plain_time
        if not self._pay(max(price, _MIN_ALTERNATIVE_PRICE)):
            return None
        self._turn = (self._turn + 1) % len(choices)
        return Exploration(lengths, self._steps_to_time, draft_steps)

    def probe(self, forecast: Forecast, floors: list[int], free: bool) -> Exploration | None:
        """Explores while drafting does not pay: some requests get one draft token, to see whether
        that still holds. A `free` probe is not charged to the budget."""
        prefills = forecast.traffic.prefills_now
        follows_up = self._follows_up
        if prefills and not forecast.traffic.always_prefills:
            # A probe that is due waits for the next step, which may have no prefill.
            return Exploration(floors, 1) if free or follows_up else None
        self._follows_up = False
        credit = _FOLLOW_UP_CREDIT * follows_up
        if not free and self._budget + credit < _MIN_PROBE_PRICE:
            return None
        if forecast.shapes.trims_missing_rows:  # There a lookup is always on, and needs no probe.
            forecast = forecast.with_draft_steps(None)
        elif forecast.lookup_rates and forecast.shapes.saves_draft_steps and not any(floors):
            # Probes alternate between using the method and using the lookup alone. A free probe
            # uses the method, and a follow-up does not take a new turn.
            lookup_only = not free and (self._probes + follows_up) % 2
            forecast = forecast.with_draft_steps(0 if lookup_only else None)
        probed = _requests_to_probe(forecast, floors, follows_up)
        lengths = list(floors)
        for index in probed:
            lengths[index] += 1

        # A probe slows two steps: the one that drafts its tokens, and the one that verifies them.
        longest = max(lengths)
        usual_k, usual_total = max(floors), sum(floors)
        drafting = forecast.step_time(usual_k, usual_total, longest, prefills)
        verifying = forecast.step_time(longest, sum(lengths), usual_k, prefills)
        usual = forecast.step_time(usual_k, usual_total, usual_k, prefills)
        step_price = max((drafting + verifying) / usual - 2, _MIN_PROBE_PRICE)
        catch_up_price = forecast.catch_up_time(lengths) / forecast.plain_time
        if any(forecast.requests[index].missed_tokens for index in probed):
            catch_up_price = max(catch_up_price, _MIN_CATCH_UP_PRICE)
        # After an expensive KV catch-up, a few more tries add little to the price.
        steps = 1 if free else min(1 + int(catch_up_price / step_price / 2), _MAX_PROBE_STEPS)
        if not free and not self._pay(catch_up_price + steps * step_price, credit):
            return None
        self._probes += 1
        self.probing = True
        for index in probed:
            forecast.requests[index].last_probed = self._probes
        return Exploration(lengths, steps, forecast.draft_steps)

    def _pay(self, price: float, credit: float = 0.0) -> bool:
        if affordable := price <= self._budget + credit:
            self._budget -= price
        return affordable


def _requests_to_probe(forecast: Forecast, floors: list[int], follows_up: bool) -> Sequence[int]:
    """Returns the request that is cheapest to probe, and any that add little to its price. Equally
    cheap requests take turns, except that a follow-up prefers those that were probed last."""
    requests = forecast.requests
    sign = -1 if follows_up else 1
    order = sorted(
        (index for index, request in enumerate(requests) if floors[index] < request.cap),
        key=lambda index: (requests[index].missed_tokens, sign * requests[index].last_probed),
    )
    if not forecast.shapes.favours_even(len(requests), max(*floors, 1)):
        return order[:1]
    # The other requests' rows are free, so they join until the KV catch-up's time would double.
    missed = 0
    limit = 2 * forecast.costs.catch_up_time(requests[order[0]].missed_tokens, forecast.plain_time)
    for count, index in enumerate(order):
        missed += requests[index].missed_tokens
        if forecast.costs.catch_up_time(missed, forecast.plain_time) > limit:
            return order[:count]
    return order
