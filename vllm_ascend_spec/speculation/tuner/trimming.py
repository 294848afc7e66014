"""Chooses the draft tokens that are worth a row, where a worker can leave the others out of a step.

The scheduler plans a step before its drafts exist. So it offers a copy all the room that it may
need, and sends the price of rows. The worker knows each draft's source and match, and decides.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

import numpy as np

from vllm_ascend_spec.speculation.tuner.sources import (
    CERTAIN,
    CONFIDENT_MATCH,
    Chances,
    Origin,
    first_chances,
)

# The batch's draft rows at which a step is priced. The first ones are the lengths that have graphs.
PRICED_ROWS = (0, 1, 2, 3, 4, 5, 7, 11, 15, 23, 31, 47, 63, 95, 127, 191, 255, 511, 1023, 4095)

STEPS_TO_COOL = 6
_FIRST_CHANCES = first_chances(has_a_drafter=True)


class Draft(NamedTuple):
    origin: Origin
    tokens: int
    is_cold: bool = False  # Its request has not copied for `STEPS_TO_COOL` steps.


class Trimming(NamedTuple):
    """What the scheduler tells a worker that trims a step."""

    # The step's time at each of the first `PRICED_ROWS`. It is empty while the length is not tuned.
    seconds: Sequence[float] = ()
    # Request -> how many of the method's tokens count, if it has more room than that for a copy.
    method_limits: Mapping[str, int] = {}


def rows_to_keep(
    drafts: Sequence[Draft], requests: int, chances: Chances, seconds: Sequence[float]
) -> list[int]:
    """Returns how many tokens of each request's draft to verify, for the most tokens per second.

    The batch has so many `requests`, with a draft or without. A drafter's tokens are all kept,
    because the tuner has asked for them.
    """
    if not seconds:
        return list(map(_hedged, drafts))
    kept = [0] * len(drafts)
    expected = float(requests)
    optional: list[tuple[float, int]] = []  # (chance, request)
    for request, draft in enumerate(drafts):
        origin, tokens, _ = draft
        if not tokens:
            continue
        running = list(accumulate(_chances_of(draft, chances), mul))
        kept[request] = min(origin.method_tokens, tokens) if origin.match else tokens
        expected += sum(running[: kept[request]])
        optional += [(chance, request) for chance in running[kept[request] :]]

    # Chances fall along a draft, so the likeliest tokens are the first of each.
    optional.sort(reverse=True)
    fewest = sum(kept)
    most = min(fewest + len(optional), PRICED_ROWS[len(seconds) - 1])
    if most <= fewest:
        return kept
    totals = np.array([fewest, *(rows for rows in PRICED_ROWS if fewest < rows < most), most])
    gains = np.cumsum([expected, *(chance for chance, _ in optional)])
    speeds = gains[totals - fewest] / np.interp(totals, PRICED_ROWS[: len(seconds)], seconds)
    for _, request in optional[: totals[speeds.argmax()] - fewest]:
        kept[request] += 1
    return kept


def _is_weak(origin: Origin) -> bool:
    return 0 < origin.match < CONFIDENT_MATCH and not origin.is_confident


def _chances_of(draft: Draft, chances: Chances) -> list[float]:
    """Returns the chance of each token, given those before it.

    Edits earn short matches a good record, because there they resume a copy. That says nothing of
    a request that has not been copying, so the record may only lower its first guess.
    """
    doubted = _FIRST_CHANCES if draft.is_cold and _is_weak(draft.origin) else chances
    entries = draft.origin.entries(draft.tokens)
    return [min(chances[entry], doubted[entry]) / CERTAIN for entry in entries]


def _hedged(draft: Draft) -> int:
    """Returns the tokens to keep where rows have no price. A short match seldom goes on."""
    origin, tokens, _ = draft
    return min(tokens, 2 * origin.match - 1) if _is_weak(origin) else tokens
