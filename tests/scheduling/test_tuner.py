"""The tuner against a simulated device, whose costs and acceptance are known."""

import logging
import random
from statistics import harmonic_mean

import pytest

from vllm_ascend_spec.graphs.lengths import draft_lengths
from vllm_ascend_spec.scheduling.report import Reason, Report
from vllm_ascend_spec.scheduling.tuner import Candidate, LengthTuner

CEILING = 7


def cost(requests, drafts, passes):
    """Bound by memory up to 6 rows and by arithmetic after that; a drafter pass is a fifth."""
    return max(1, (requests + drafts) / 6) + 0.2 * passes


class Simulation:
    def __init__(self, requests, catch_up=0.0, keeps_even=False):
        """`catch_up` is what a rested draft model takes for each token that it missed."""
        self.catch_up, self.stalls = catch_up, iter(())
        self.tuner, self.rng = LengthTuner(draft_lengths(CEILING), keeps_even), random.Random(0)
        self.plans = set()
        self.requests = [Candidate(cap=CEILING) for _ in range(requests)]

    def speedup(self, rates, steps):
        tokens = seconds = 0
        self.totals = [0] * len(rates)
        for _ in range(steps):
            lengths = self.tuner.choose(self.requests, 100)
            self.plans.add(tuple(lengths))
            missed = sum(r.behind for r, n in zip(self.requests, lengths, strict=True) if n)
            shape = self.tuner.shape_of(lengths, max(lengths), missed)
            seconds += (taken := cost(*shape[:3]) + self.catch_up * missed)
            measured = taken * self.rng.uniform(0.95, 1.05) + next(self.stalls, 0)
            self.tuner.costs.record(shape, 100, measured)
            for index, (length, rate) in enumerate(zip(lengths, rates, strict=True)):
                kept = next((i for i in range(length) if self.rng.random() > rate), length)
                tokens += 1 + kept
                self.totals[index] += length
                if length:
                    self.tuner.observe(self.requests[index], length, kept)
                    self.requests[index].behind = 0
                elif self.catch_up:
                    self.requests[index].behind += 1
        return tokens / seconds / (len(rates) / cost(len(rates), 0, 0))


@pytest.mark.parametrize("rate", [0.5, 0.7, 0.9, 1.0])
def test_it_comes_close_to_the_best_fixed_length(rate):
    best = max(sum(rate**i for i in range(k + 1)) / cost(1, k, k) for k in range(CEILING + 1))
    assert Simulation(1).speedup([rate], 1500) > 0.92 * best


@pytest.mark.parametrize("requests", [1, 8, 32])
def test_useless_drafts_cost_under_three_percent_and_good_ones_bring_it_back(requests):
    simulation = Simulation(requests)
    assert simulation.speedup([0] * requests, 400) > 0.97
    if requests == 1:  # larger batches are bound by arithmetic, and never gain
        simulation.speedup([0.9], 100)
        assert simulation.speedup([0.9], 200) > 2


@pytest.mark.parametrize("requests", [1, 8, 32])
@pytest.mark.parametrize("catch_up", [0.001, 0.016, 0.1])
def test_probing_stays_cheap_whatever_a_rested_drafter_costs_to_wake(requests, catch_up):
    simulation = Simulation(requests, catch_up)
    simulation.speedup([0] * requests, 100)
    speedups = []
    for _ in range(10):
        simulation.requests = [Candidate(cap=CEILING, behind=50) for _ in range(requests)]
        speedups.append(simulation.speedup([0] * requests, 100))
    assert harmonic_mean(speedups) > 0.975


@pytest.mark.parametrize("catch_up, prompt", [(0.0002, 4000), (0.016, 50)])
def test_a_rested_drafter_comes_back_once_its_catching_up_is_affordable(catch_up, prompt):
    simulation = Simulation(1, catch_up)
    simulation.speedup([0], 400)
    simulation.requests = [Candidate(cap=CEILING, behind=prompt)]
    simulation.speedup([0.9], 300)
    assert simulation.speedup([0.9], 200) > 2


@pytest.mark.parametrize("step", range(12))
def test_one_stalled_step_does_not_end_speculation(step):
    """The first step of a kind may compile a kernel, and is then the only evidence of its cost."""
    simulation = Simulation(1, catch_up=0.016)
    simulation.stalls = iter([0] * step + [1000])
    simulation.speedup([0.9], 100)
    assert simulation.speedup([0.9], 200) > 2


def test_drafts_go_to_the_requests_that_accept_them():
    simulation = Simulation(3)
    simulation.speedup([0.95, 0, 0], 400)
    assert simulation.totals[0] > 2 * max(simulation.totals[1:])


def test_a_cap_holds_and_a_pinned_request_keeps_its_length():
    simulation = Simulation(2)
    simulation.requests = [Candidate(cap=2), Candidate(cap=3, pinned=True)]
    simulation.speedup([1, 0], 100)
    assert simulation.totals[0] <= 200 and simulation.totals[1] == 300


def test_fruitless_speculation_warns_once(monkeypatch):
    warnings, report = [], Report("ngram")
    handler = logging.Handler(logging.WARNING)
    handler.emit = warnings.append
    monkeypatch.setattr(logging.getLogger("vllm"), "handlers", [handler])
    for _ in range(500):
        report.count_step(1, Reason.OPTED_OUT)
    assert not warnings
    for _ in range(500):
        report.count_step(1, Reason.NO_MATCH)
    assert len(warnings) == 1 and "no_match" in warnings[0].getMessage()


def test_kept_even_every_plan_has_a_graph_and_speculation_still_ends_and_returns():
    simulation = Simulation(2, keeps_even=True)
    assert simulation.speedup([0, 0], 400) > 0.97
    simulation.speedup([0.95, 0.6], 200)
    assert simulation.speedup([0.95, 0.6], 200) > 1.5
    simulation.requests[0].pinned = True
    simulation.speedup([0, 0], 50)
    assert simulation.plans <= {(length, length) for length in draft_lengths(CEILING)}
