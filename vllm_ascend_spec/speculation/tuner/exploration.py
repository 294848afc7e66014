"""Spends a small share of the time on lengths that do not look best, so no estimate goes stale.

Prices and savings are in plain steps.
"""

from collections.abc import Sequence
from typing import NamedTuple

from vllm_ascend_spec.speculation.tuner.forecast import Forecast

_SHARE = 0.01
_CREDIT = 3.0  # for following up a probe that succeeded
# Whatever the forecast says, for a rare step's cost is the least well known.
_CHEAPEST_PROBE, _CHEAPEST_NEIGHBOUR, _CHEAPEST_WAKING = 0.08, 0.4, 0.6
_LONGEST_PROBE = 4  # steps


class Trial(NamedTuple):
    lengths: list[int]
    steps: int
    passes: int | None = None  # if not the forecast's


class Trials:
    def __init__(self, steps_to_time: int) -> None:
        self._steps_to_time = steps_to_time
        self._savings = 0.0
        self._turn = self._probes = 0
        self.probing = self._follows_up = False

    def save(self, steps: int) -> None:
        self._savings += _SHARE * steps

    def note_success(self) -> None:
        """A probe's draft was accepted."""
        self.probing, self._follows_up = False, True

    def beside(
        self,
        forecast: Forecast,
        fastest: list[int],
        longer: list[int] | None,
        shorter: list[int] | None,
        asleep: list[int],
        more_passes: int | None,
    ) -> Trial | None:
        """While drafting pays, in turn: its two neighbours, a request too dear to wake alone, whose
        prefix others may share, and more of the method's own drafts beside copies."""
        self.probing = self._follows_up = False
        choices = (longer, shorter, asleep, more_passes)
        if self._savings < _CHEAPEST_NEIGHBOUR or not any(choices):
            return None
        while not choices[self._turn]:
            self._turn = (self._turn + 1) % len(choices)
        speed, passes = forecast.speed(fastest), None
        if lengths := (longer, shorter, None, None)[self._turn]:
            price = self._steps_to_time * (1 - forecast.speed(lengths) / speed)
        elif choices[self._turn] is asleep:
            lengths, requests = list(fastest), forecast.requests
            index = min(asleep, key=lambda index: requests[index].behind)
            lengths[index] = min(max(fastest), requests[index].cap)
            price = forecast.waking(lengths) / forecast.plain
        else:
            lengths, passes, other = fastest, more_passes, forecast.with_passes(more_passes)
            price = self._steps_to_time * (1 - other.speed(lengths) / speed)
            price += other.waking(lengths) / forecast.plain
        if not self._pay(max(price, _CHEAPEST_NEIGHBOUR)):
            return None
        self._turn = (self._turn + 1) % len(choices)
        return Trial(lengths, self._steps_to_time, passes)

    def probe(self, forecast: Forecast, floors: list[int], free: bool) -> Trial | None:
        """While nothing is worth drafting: one draft, to see whether that still holds."""
        prefills, follows_up = forecast.traffic.prefills_now, self._follows_up
        if prefills and not forecast.traffic.always_prefills:
            return Trial(floors, 1) if free or follows_up else None  # the next step, then
        self._follows_up, credit = False, _CREDIT * follows_up
        if not free and self._savings + credit < _CHEAPEST_PROBE:
            return None
        if forecast.copy_rates and forecast.shapes.saves_draft_steps and not any(floors):
            # In turn with the method and without it, unless it is a first probe or a success's.
            alone = not free and (self._probes + follows_up) % 2
            forecast = forecast.with_passes(0 if alone else None)
        probed = _cheapest(forecast, floors, follows_up)
        lengths = list(floors)
        for index in probed:
            lengths[index] += 1
        most, usual = max(lengths), (max(floors), sum(floors))
        drafting = forecast.step(*usual, most, prefills)
        verifying = forecast.step(most, sum(lengths), max(floors), prefills)
        a_step = (drafting + verifying) / forecast.step(*usual, max(floors), prefills) - 2
        a_step, waking = max(a_step, _CHEAPEST_PROBE), forecast.waking(lengths) / forecast.plain
        if any(forecast.requests[index].behind for index in probed):
            waking = max(waking, _CHEAPEST_WAKING)
        # A drafter that was dear to wake may as well have a few tries.
        steps = 1 if free else min(1 + int(waking / a_step / 2), _LONGEST_PROBE)
        if not free and not self._pay(waking + steps * a_step, credit):
            return None
        self._probes, self.probing = self._probes + 1, True
        for index in probed:
            forecast.requests[index].last_probed = self._probes
        return Trial(lengths, steps, forecast.passes)

    def _pay(self, price: float, credit: float = 0.0) -> bool:
        if affordable := price <= self._savings + credit:
            self._savings -= price
        return affordable


def _cheapest(forecast: Forecast, floors: list[int], follows_up: bool) -> Sequence[int]:
    """One request to probe, and those that add little to its price. They take turns, except after a
    success."""
    requests, sign = forecast.requests, -1 if follows_up else 1
    order = sorted(
        (index for index, request in enumerate(requests) if floors[index] < request.cap),
        key=lambda index: (requests[index].behind, sign * requests[index].last_probed),
    )
    if not forecast.shapes.favours_even(len(requests), max(*floors, 1)):
        return order[:1]
    missed, most = 0, 2 * forecast.costs.waking(requests[order[0]].behind, forecast.plain)
    for count, index in enumerate(order):
        missed += requests[index].behind
        if forecast.costs.waking(missed, forecast.plain) > most:
            return order[:count]
    return order
