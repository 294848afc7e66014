"""Prices rows and draft steps, for the choices that only a worker can make in time."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from vllm_ascend_spec.speculation.tuner.forecast import Forecast
from vllm_ascend_spec.speculation.tuner.sources import Chances
from vllm_ascend_spec.speculation.tuner.trimming import PRICED_ROWS


class Prices(NamedTuple):
    """`StepPlan` and `Trimming` explain the other fields."""

    chances: Chances | None = None
    of_rows: Sequence[float] = ()
    copy_room: int = 0  # Where rows have prices, a request with a source is offered so many.
    min_chance: float = 0.0
    min_chance_to_draft: float = 0.0


NO_PRICES = Prices()


def row_prices(forecast: Forecast, max_k: int, draft_steps: int) -> list[float]:
    """Returns a step's seconds at each of `PRICED_ROWS`, as far as this batch can reach."""
    most = max_k * len(forecast.requests)
    seconds = []
    for rows in PRICED_ROWS:
        seconds.append(forecast.step_time(min(rows, max_k), rows, draft_steps))
        if rows >= most:
            break
    # Fewer rows cannot take longer. A time that says so is stale, and would never be taken again.
    return list(accumulate(reversed(seconds), min))[::-1]


def beside_a_prefill(seconds: Sequence[float]) -> list[float]:
    """Returns row prices for a step with a prompt, which has used up the rows that are cheap."""
    rows = PRICED_ROWS[: len(seconds)]
    per_row = (seconds[-1] - seconds[-2]) / (rows[-1] - rows[-2])
    per_row = max(per_row, (seconds[-1] - seconds[0]) / rows[-1])
    return [seconds[0] + per_row * count for count in rows]


def drafter_thresholds(forecast: Forecast, lengths: list[int]) -> tuple[float, float]:
    """Returns `min_chance` and `min_chance_to_draft`, given the lengths that look fastest.

    Each is a time, in the tokens that the batch would otherwise gain in it.
    """
    k, most = min(max(lengths), forecast.draft_steps), forecast.shapes.method_k
    requests = sum(length > 0 for length in lengths)

    def time(rows_each: int, draft_steps: int) -> float:
        return forecast.stopped_step_time(rows_each, rows_each * requests, draft_steps)

    # Rows get dearer as they add up. The threshold decides about those near the usual length.
    longer = min(k + 1, most)
    per_row = max(time(longer, k) - time(k - 1, k), 0) / ((longer - k + 1) * requests)
    per_draft_step = max(time(k, most) - time(k, 1), 0) / max(most - 1, 1)
    speed = forecast.speed(lengths)
    # A draft step is wasted on a request whose tokens a copy then replaces.
    copied = [match for match, _, _ in forecast.lookup_rates or ()]
    useful = max(1 - sum(copied) / len(lengths), 1e-3)
    return speed * per_row, speed * (per_draft_step / useful + per_row * requests)
