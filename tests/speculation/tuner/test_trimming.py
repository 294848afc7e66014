"""The record of each source, and the choice of the draft tokens that are worth a row."""

import itertools
import math
import random

import numpy as np
import pytest

from vllm_ascend_spec.speculation.tuner.prices import beside_a_prefill
from vllm_ascend_spec.speculation.tuner.sources import (
    CERTAIN,
    Origin,
    Source,
    SourceRecords,
    first_chances,
)
from vllm_ascend_spec.speculation.tuner.trimming import PRICED_ROWS, Draft, rows_to_keep

GUESSES = first_chances(has_a_drafter=False)


def prices(per_row, free=0):
    return [1 + per_row * max(rows - free, 0) for rows in PRICED_ROWS]


def after(records, steps, *drafts):
    for _ in range(steps):
        for origin, verified, accepted in drafts:
            records.observe(origin, verified, accepted)
        records.end_step()
    return records


def test_each_source_and_each_match_has_its_own_record():
    wrong, right = Origin(Source.LOOKUP, match=8), Origin(Source.CORPUS, match=2)
    records = after(SourceRecords(has_a_drafter=True), 64, (wrong, 5, 0), (right, 2, 2))
    fresh = SourceRecords(has_a_drafter=True)
    assert records.chance(Source.LOOKUP, 8) < 0.15
    assert min(records.chance(Source.CORPUS, match) for match in (2, 3)) > 0.9
    # Tokens after a rejected one, and after the end of a draft, were not judged.
    untouched = [(Source.LOOKUP, 7), (Source.LOOKUP, 9), (Source.CORPUS, 4), (Source.METHOD, 0)]
    assert all(records.chance(*entry) == fresh.chance(*entry) for entry in untouched)


def test_the_tokens_that_a_source_continued_count_for_the_method():
    continued = Origin(Source.LOOKUP, is_confident=True, method_tokens=2, match=4)
    records = after(SourceRecords(has_a_drafter=True), 64, (continued, 9, 2))
    assert records.chance(Source.METHOD, 0) > 0.95 and records.chance(Source.LOOKUP, 6) < 0.15


def test_a_match_that_is_no_longer_tried_regains_its_first_guess():
    records = SourceRecords(has_a_drafter=False)
    guess = records.chance(Source.METHOD, 3)
    assert after(records, 64, (Origin(match=3), 1, 0)).chance(Source.METHOD, 3) < guess / 4
    assert after(records, 4000).chance(Source.METHOD, 3) > guess * 0.8


@pytest.mark.parametrize("seed", range(20))
def test_no_other_rows_give_more_tokens_a_second(seed):
    rng = random.Random(seed)
    sources = [Source.METHOD, Source.PREDICTION, Source.CORPUS]
    drafts = [
        Draft(Origin(rng.choice(sources), match=rng.randint(1, 12)), rng.randint(0, 5))
        for _ in range(3)
    ]
    requests, seconds = 3 + rng.randint(0, 2), prices(rng.uniform(0, 0.2), rng.randint(0, 3))

    def speed(kept):
        chances = [
            [GUESSES[entry] / CERTAIN for entry in draft.origin.entries(rows)]
            for draft, rows in zip(drafts, kept, strict=True)
        ]
        accepted = sum(math.prod(own[: n + 1]) for own in chances for n in range(len(own)))
        return (requests + accepted) / np.interp(sum(kept), PRICED_ROWS, seconds)

    choices = itertools.product(*(range(draft.tokens + 1) for draft in drafts))
    best = max(speed(kept) for kept in choices if sum(kept) in PRICED_ROWS)
    assert speed(rows_to_keep(drafts, requests, GUESSES, seconds)) >= best - 1e-9


def test_a_weak_match_gets_a_row_only_while_rows_are_cheap():
    drafts = [Draft(Origin(match=1), 15), Draft(Origin(Source.PREDICTION, True, match=6), 15)]
    assert rows_to_keep(drafts, 2, GUESSES, prices(0)) == [15, 15]
    assert rows_to_keep(drafts, 4, GUESSES, prices(0.08)) == [0, 15]
    assert rows_to_keep(drafts, 32, GUESSES, prices(1 / 32)) == [0, 0]


def test_a_drafters_tokens_are_never_cut():
    continued = Origin(Source.LOOKUP, is_confident=True, method_tokens=2, match=4)
    assert rows_to_keep([Draft(Origin(), 3), Draft(continued, 9)], 2, GUESSES, prices(9)) == [3, 2]


def test_no_row_past_the_last_price_is_taken_for_free():
    drafts = [Draft(Origin(match=15), 15)] * 2
    assert sum(rows_to_keep(drafts, 2, GUESSES, prices(0.01)[:7])) == PRICED_ROWS[6]


def test_a_prefill_leaves_no_row_free():
    assert beside_a_prefill(prices(0.1, free=4)[:9]) == pytest.approx(prices(0.1)[:9])


def test_a_record_from_edits_buys_no_rows_for_a_request_that_is_not_copying():
    records, weak = SourceRecords(has_a_drafter=False), Origin(match=1)
    after(records, 100, (weak, 15, 15))
    strong = Origin(match=8)
    rows = [
        rows_to_keep([Draft(origin, 15, is_cold)], 1, records.chances, prices(0.25))
        for origin in (weak, strong)
        for is_cold in (False, True)
    ]
    assert rows == [[15], [0], [15], [15]]
