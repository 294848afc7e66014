"""The fit of step costs, and the choice of steps to time at start-up, on made-up times."""

import random

import pytest

from vllm_ascend_spec.speculation.tuner.costs import StepCosts
from vllm_ascend_spec.speculation.tuner.steps import Drafting, Forward, Timing, Work
from vllm_ascend_spec.speculation.tuner.trials import Trial, time_trials

LENGTHS = (0, 1, 3, 7)


def work(k, requests=1):
    return Work((Forward(requests, requests * (k + 1), False), Drafting()), 0, requests, longest=k)


def seconds(k):
    return 0.02 + 0.001 * k


def started(overlap):
    costs = StepCosts(overlap)
    costs.start_from([Timing(work(k), seconds(k)) for k in LENGTHS])
    return costs


def ratio_after(costs, runs):
    """Runs are (length, steps, slowness). Returns the predicted cost of 7 drafts over that of 0."""
    rng = random.Random(0)
    for k, steps, slowness in runs:
        for _ in range(steps):
            costs.record(work(k), seconds(k) * slowness * rng.lognormvariate(0, 0.03))
    costs.fit()
    return costs.predict(work(7).shape, 0) / costs.predict(work(0).shape, 0)


TRUE_RATIO = seconds(7) / seconds(0)
both_ways = pytest.mark.parametrize("overlap", [False, True])


@both_ways
@pytest.mark.parametrize("slowness", [0.7, 1.3, 4])
def test_a_shape_that_ran_in_another_spell_costs_what_it_did(overlap, slowness):
    runs = [(0, 100, 1), (0, 30, slowness), (7, 100, slowness), (7, 30, 1), (0, 30, 1)]
    assert ratio_after(started(overlap), runs) == pytest.approx(TRUE_RATIO, rel=0.06)


@both_ways
def test_a_stall_through_a_shapes_first_steps_does_not_make_it_dear(overlap):
    runs = [(0, 5, 1), (7, 5, 5), (0, 10, 1)]
    assert ratio_after(started(overlap), runs) < 1.25 * TRUE_RATIO


@both_ways
def test_real_steps_outweigh_start_up_where_they_keep_differing(overlap):
    runs = [(0, 40, 1), (7, 8, 1.6)] * 8
    assert ratio_after(started(overlap), runs) == pytest.approx(1.6 * TRUE_RATIO, rel=0.1)


TRIALS = {Trial(size, k, 0): work(k, size) for size in (1, 4, 16, 64) for k in LENGTHS}


def timed_within(budget, first_run=0.0):
    """Returns the timings and the seconds spent, where a step takes 0.16 s and 16 rows 0.4 s."""
    spent = {}

    def run(trial):
        runs = spent.setdefault(trial, [])
        runs.append(0.144 + 0.016 * TRIALS[trial].shape[0].rows + first_run * (not runs))
        return runs[-1]

    return time_trials(run, TRIALS, budget), sum(map(sum, spent.values()))


def test_start_up_keeps_to_its_budget():
    timings, spent = timed_within(8)
    assert 5 < spent < 8.2 and {work.requests for work, _ in timings} == {1, 4, 16}
    assert not timed_within(0.5)[0]  # Plain steps alone compare nothing.


def test_a_first_compilation_is_not_taken_for_a_steps_cost():
    timings, _ = timed_within(8, first_run=0.5)
    assert len(timings) > 4 and set(timings) <= set(timed_within(1000)[0])
