"""The real planner and tuner on a simulated device, whose costs and acceptance are known."""

import logging
import multiprocessing
import traceback
from dataclasses import replace

import cloudpickle
import pytest

from tests.support import forking
from tests.support.simulated_devices import CPU, NPU
from tests.support.simulated_loads import (
    AS_PUBLISHED,
    BUSY,
    EDITS,
    FAIR,
    GOOD,
    NO_REPEATS,
    ON_A_CPU,
    ON_AN_NPU,
    PUBLISHED,
    SOAK,
    SYNCHRONOUS_CPU,
    USELESS,
)
from tests.support.simulation import BLOCK, CHUNK, Load, Simulation, Text, compare, fixed_speed
from vllm_ascend_spec.speculation.scheduler.report import Reason, Report
from vllm_ascend_spec.speculation.tuner.acceptance import LookupAcceptance, PooledAcceptance
from vllm_ascend_spec.speculation.tuner.forecast import Candidate, Forecast, Traffic

LOADS = ON_AN_NPU | ON_A_CPU | BUSY | AS_PUBLISHED


def answer_calls(pipe):
    while message := pipe.recv_bytes():
        try:
            function, args = cloudpickle.loads(message)
            pipe.send((function(*args), None))
        except Exception:
            pipe.send((None, traceback.format_exc()))


@pytest.fixture(scope="module")
def apart():
    """Runs a function in another process: vLLM's configuration changes the one it is made in."""
    pipe, theirs = multiprocessing.Pipe()
    process = forking.fork(answer_calls, theirs)
    theirs.close()

    def call(function, *args):
        pipe.send_bytes(cloudpickle.dumps((function, args)))
        result, failure = pipe.recv()
        assert not failure, failure
        return result

    yield call
    process.kill()
    process.join()


def over_plain(simulation, **changes):
    """Returns the speed of the simulation's next run, over that of plain decoding."""
    speed = simulation.run(**changes)
    return speed / fixed_speed(simulation.load, 0)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            name, marks=[pytest.mark.slow] * (load.requests > 16 or name in BUSY | PUBLISHED)
        )
        for name, load in LOADS.items()
    ],
)
def test_it_is_within_5_percent_of_the_best_fixed_length_and_3_of_plain_decoding(apart, name):
    found = apart(compare, LOADS[name])
    assert found.over_best > 0.95 and found.over_plain > 0.97, found


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_the_fitted_devices_give_the_published_times(apart, name):
    load, length, *published = PUBLISHED[name]
    simulated = [load.requests / apart(fixed_speed, load, k) for k in (0, length)]
    assert simulated == pytest.approx(published, rel=0.06)


def test_no_one_length_would_pass_that(apart):
    def shares_of_the_best():
        names = ("draft model, good", "draft model, useless")
        speeds = [[fixed_speed(LOADS[name], k) for k in (0, 1, 4)] for name in names]
        return [[speed / max(each) for speed in each] for each in speeds]

    assert all(min(shares) < 0.95 for shares in zip(*apart(shares_of_the_best), strict=True))


@pytest.mark.parametrize("device", [NPU, CPU, SYNCHRONOUS_CPU], ids=["npu", "cpu", "synchronous"])
def test_no_match_is_not_taken_for_a_rejection(apart, device):
    def rates(text):
        (simulation := Simulation(Load("ngram", 1, (text,), device=device))).run()
        return simulation.planner.tuner.method_acceptance.rates

    match, first, _ = apart(rates, Text(1.0, matches=0.4))
    assert match < 0.7 and first > 0.95
    match, first, _ = apart(rates, Text(0.4))
    assert match > 0.95 and first < 0.6


@pytest.mark.parametrize("requests", [1, 2])
def test_the_chunks_of_a_prefill_leave_the_ramp_alone(apart, requests):
    def lengths_beside_and_after_the_prefills():
        load = Load("eagle3", requests, GOOD, prompt=30 * CHUNK, reply=200, tokens=45)
        load = replace(load, timing_budget=0)
        (simulation := Simulation(load)).run()
        return simulation.lengths[-simulation.counts["decodes alone"] :], simulation.counts

    lengths, counts = apart(lengths_beside_and_after_the_prefills)
    assert counts["prefills"] > 15
    assert lengths[:5] == [0] * 5 and next(filter(None, lengths)) == 1 and max(lengths) > 1


def test_a_cached_prefix_that_the_drafter_missed_has_a_price(apart):
    def prices_and_tokens_read(texts):
        load = Load("draft_model", 4, texts, prompt=20, shared=400, reply=100, tokens=400)
        load = replace(load, timing_budget=0)  # So the drafter skips the first request's prompt.
        simulation, first_prices = Simulation(load), {}
        choose = (planner := simulation.planner).tuner.choose

        def noting(requests, context):
            for name, plan in planner.plans.items():
                first_prices.setdefault(name, plan.missed_tokens)
            return choose(requests, context)

        planner.tuner.choose = noting
        simulation.run()
        return list(first_prices.values()), simulation.counts["caught_up"]

    prices, read = apart(prices_and_tokens_read, GOOD)
    assert prices[:4] == [0] + [400 * BLOCK] * 3 and prices[-1] == 0
    assert 400 * BLOCK <= read < 420 * BLOCK  # It is read once for all that share it.


def test_no_kv_catch_up_is_made_for_less_than_it_costs(apart):
    def tokens_read(blocks):
        simulation = Simulation(Load("draft_model", 1, USELESS, reply=100, device=CPU, tokens=500))
        simulation.run()
        before = simulation.counts["caught_up"]
        simulation.run(prompt=20, shared=blocks, tokens=2000)
        return simulation.counts["caught_up"] - before

    assert apart(tokens_read, 100) == 0 and apart(tokens_read, 1) > BLOCK


def test_a_kv_catch_up_is_dearer_the_more_recently_its_request_has_copied(apart):
    def speeds_over_plain():
        simulation = Simulation(Load("draft_model", 1, GOOD, reply=100, device=CPU, tokens=500))
        simulation.run()
        tuner, speeds = simulation.planner.tuner, []
        for steps in (1, 16, 128, 1000):
            requests = [Candidate(cap=4, missed_tokens=400, steps_since_copy=steps)]
            rates = [(1, 0.8, 0.8)]
            forecast = Forecast(tuner.costs, tuner.shapes, Traffic(), requests, rates, None, 500)
            speeds.append(forecast.speed([4]) / forecast.speed([0]))
        return speeds

    in_a_copy, lately, long_ago, longer_ago = apart(speeds_over_plain)
    assert in_a_copy < 1 < long_ago and in_a_copy < lately < long_ago == longer_ago


def test_a_busy_server_seldom_refits_or_decides(apart):
    def counts():
        (simulation := Simulation(Load("eagle3", 32, FAIR, reply=100, tokens=2000))).run()
        tuner = simulation.planner.tuner
        return simulation.counts, tuner.costs.fits, tuner.decisions

    steps, fits, decisions = apart(counts)
    assert steps["prefills"] > steps["steps"] / 3
    assert fits < steps["steps"] / 25 and decisions < steps["steps"] / 6


def test_a_mixed_load_gets_short_drafts_only_if_every_fixed_length_would_lose(apart):
    soak, smaller = (
        apart(compare, SOAK),
        replace(SOAK, drafter=None, device=NPU, reply=60, tokens=3000),
    )
    assert soak.best == 0 and soak.mean_length < 0.1 and soak.over_plain > 0.97
    smaller = apart(compare, smaller)
    assert smaller.best > 0 and smaller.mean_length > 1 and smaller.over_best > 0.95


@pytest.mark.parametrize(
    "load, good",
    [
        (Load("draft_model", 1, USELESS), GOOD),
        (Load("draft_model", 16, USELESS), GOOD),
        (Load("draft_model", 16, USELESS, prompt=60, shared=16), GOOD),
        (Load("draft_model", 1, USELESS, prompt=50, device=CPU), GOOD),
        (Load("eagle3", 8, USELESS), GOOD),
        (Load("ngram", 1, NO_REPEATS, device=CPU, prompt=50), EDITS),
    ],
)
def test_speculation_ends_when_it_is_useless_and_comes_back(apart, load, good):
    def speedups():
        simulation = Simulation(replace(load, tokens=1000, texts=good))
        for texts in (good, load.texts, good):
            simulation.run(texts=texts)
            yield over_plain(simulation)

    before, useless, after = apart(lambda: list(speedups()))
    assert useless < 1.1 and after > 0.9 * before > 1.2


def test_one_stalled_step_does_not_end_speculation(apart):
    """The first step of a kind may compile a kernel, and is then the only evidence of its cost."""

    def speedup(step, device):
        simulation = Simulation(Load("draft_model", 1, GOOD, prompt=50, tokens=600, device=device))
        simulation.stalls = {step: 30_000}
        simulation.run()
        return over_plain(simulation)

    assert min(apart(speedup, step, device) for step in range(24) for device in (NPU, CPU)) > 1.5


def test_without_graphs_draft_tokens_go_to_the_requests_that_accept_them(apart):
    def drafts():
        texts = (Text(0.95), Text(0), Text(0))
        load = Load("ngram", 3, texts, prompt=50, reply=4000, tokens=400, device=CPU)
        (simulation := Simulation(load)).run()
        return [simulation.drafts[name] for name in "012"]

    good, *useless = apart(drafts)
    # The ratio is 4.7. The others' draft tokens are from explorations.
    assert good > 4 * max(useless)


def beside_a_lookup(load, confident):
    """Returns the speed over that of the drafter alone, and its draft steps in an average step."""
    load = replace(load, texts=(Text(0.7, confident=confident),), prompt=100, tokens=1500)
    simulation = Simulation(replace(load, with_lookup=True))
    speed, counts = simulation.run(), simulation.counts
    return speed / Simulation(load).run(), counts["draft steps"] / counts["steps"]


@pytest.mark.parametrize("method", ["draft_model", "eagle3"])
@pytest.mark.parametrize(("device", "requests"), [(NPU, 1), (NPU, 8), (SYNCHRONOUS_CPU, 1)])
def test_beside_a_lookup_a_drafter_works_only_where_nothing_matches(
    apart, method, device, requests
):
    load = Load(method, requests, (), device=device)
    never, half, always = (apart(beside_a_lookup, load, share) for share in (0, 0.5, 1))
    assert never[0] > 0.95 and half[0] > 1.05 and always[0] > 1.3
    assert never[1] > 2 and always[1] < (0.5 if method == "draft_model" else 2)  # a head takes 1


@pytest.mark.parametrize("busy", [False, True], ids=["quiet", "busy"])
@pytest.mark.parametrize("device", [NPU, CPU], ids=["npu", "cpu"])
@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_a_fresh_server_takes_most_of_a_reply_from_its_right_prediction(
    apart, method, device, busy
):
    def share(chats):
        texts = (Text(0, predicted=True), *(NO_REPEATS if method == "ngram" else FAIR) * chats)
        load = Load(method, len(texts), texts, prompt=50, reply=120, tokens=10, device=device)
        simulation = Simulation(replace(load, busy=busy))
        simulation.run()
        reply = simulation.requests["0"].reply
        while "0" in simulation.requests:
            simulation.run(texts=texts[-1:])
        return simulation.accepted["0"] / reply

    # No draft is longer than 7 here, so at most 7 tokens in 8 can be taken.
    alone, beside_chats = apart(share, 0), apart(share, 3)
    assert alone > 0.8 and beside_chats > 0.75, (alone, beside_chats)


def test_a_burst_of_matches_promises_the_next_request_none_unless_it_has_a_prediction():
    overall, editing = PooledAcceptance(), LookupAcceptance(is_predicted=False)
    for _ in range(50):
        editing.observe(offered=7, matched=True, accepted=7)
    requests = [editing, LookupAcceptance(is_predicted=False), LookupAcceptance(is_predicted=True)]
    edit, question, predicted = (match for match, *_ in overall.update(requests, steps=1))
    assert min(edit, predicted) > 0.9 and question < 0.4


def plans_of(load, pinned=(), keeps_even=False):
    """Returns the draft lengths that the tuner chose for each step."""
    simulation, plans = Simulation(load), []
    planner = simulation.planner
    planner.tuner.shapes.keeps_even, choose = keeps_even, planner.tuner.choose
    planner.tuner.shapes.trims_missing_rows = False  # Otherwise the worker would choose.

    def noting(requests, context):
        for index in pinned:
            requests[index].pinned = True
        plans.append(tuple(choose(requests, context)))
        return plans[-1]

    planner.tuner.choose = noting
    simulation.run()
    return plans


def test_a_cap_holds_and_a_pinned_request_keeps_its_length(apart):
    load = Load("ngram", 2, (Text(1), Text(0)), caps=(2, 3), reply=4000, tokens=300)
    capped, pinned = zip(*apart(plans_of, load, [1]), strict=True)
    assert max(capped) == 2 and set(pinned) == {3}


@pytest.mark.parametrize("pinned", [(), (0,)])
def test_kept_even_a_batch_has_one_length(apart, pinned):
    load = Load("ngram", 2, (Text(0.95), Text(0)), reply=100, prompt=50, tokens=500, device=CPU)
    assert any(len(set(plan)) > 1 for plan in apart(plans_of, load, pinned))
    plans = apart(plans_of, load, pinned, True)
    assert all(len(set(plan)) == 1 for plan in plans) and max(plans)[0] > 1


def test_fruitless_speculation_warns_once(monkeypatch):
    warnings, report = [], Report("ngram")
    handler = logging.Handler(logging.WARNING)
    handler.emit = warnings.append
    monkeypatch.setattr(logging.getLogger("vllm"), "handlers", [handler])
    for _ in range(500):
        report.count_step(2, 2, [Reason.OPTED_OUT, Reason.STEERED])
    assert not warnings
    for _ in range(500):
        report.count_step(1, 1, [Reason.NO_MATCH])
    assert len(warnings) == 1 and "no_match" in warnings[0].getMessage()
