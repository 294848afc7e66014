"""A prefill node on vllm-ascend's engine, and decode nodes under its recompute scheduler.

The tests play the proxy: each prompt goes to the prefill node first, and then to a decode node.
"""

from collections import defaultdict
from dataclasses import dataclass

import pytest
from vllm import SamplingParams

from tests.support import file_connector, inside
from tests.support.step_log import log_steps
from tests.support.vendor_engine import checkpoints, on_vllm_ascend
from vllm_ascend_spec import upstream
from vllm_ascend_spec.speculation.scheduler.report import BY_SOURCE
from vllm_ascend_spec.speculation.tuner.sources import Source

slow = pytest.mark.slow
pytestmark = pytest.mark.xdist_group("decode nodes")
RECOMPUTE = {"scheduler_config": {"recompute_scheduler_enable": True}}
BLOCK, TOKENS = 128, 14
CAP = "num_speculative_tokens"
ACCEPTED = {source: accepted for source, (_, accepted) in BY_SOURCE.items()}
PROMPTS = [[48 + (seed * n + n * n) % 32 for n in range(5 + seed)] for seed in range(6)]
# Step -> the prompts that arrive. Some join a batch, and the first and last two come alone.
ARRIVALS = {0: [0, 1], 2: [2], 5: [3], 60: [4, 5]}
LENGTHS = [3, 1, 2, 0, 2, 1]


@dataclass
class Served:
    replies: dict  # request -> its tokens
    stop_reasons: dict
    steps: list
    accepted: int

    @property
    def lengths(self):
        return {rows - 1 for step in self.steps for rows in step.rows}


def serve(llm, arrivals, interfere=None, max_tokens=TOKENS):
    """`arrivals` maps a step to requests, each (name, prompt, extra arguments). `interfere(llm,
    step)` runs before each step."""
    engine, runner = llm.llm_engine, inside.runner(llm)
    steps = runner.step_log = getattr(runner, "step_log", None) or log_steps(runner)
    first, accepted = len(steps), accepted_so_far(llm)
    replies, stop_reasons, number = {}, {}, 0
    while engine.has_unfinished_requests() or number <= max(arrivals, default=0):
        for name, prompt, extra in arrivals.get(number, ()):
            extra = {"kv_transfer_params": file_connector.FOR_DECODE} | extra
            params = SamplingParams(temperature=0, max_tokens=max_tokens, extra_args=extra)
            engine.add_request(str(name), {"prompt_token_ids": prompt}, params)
        if interfere:
            interfere(llm, number)
        for output in engine.step() if engine.has_unfinished_requests() else ():
            replies[output.request_id] = list(output.outputs[0].token_ids)
            stop_reasons[output.request_id] = output.outputs[0].stop_reason
        number += 1
    inside.forget_prefixes(llm)
    return Served(replies, stop_reasons, steps[first:], accepted_so_far(llm) - accepted)


def accepted_so_far(llm):
    name = "vllm:spec_decode_num_accepted_tokens"
    return sum(metric.value for metric in llm.get_metrics() if metric.name == name)


def coming_and_going(extra=None):
    extra = defaultdict(dict, extra or {})
    return {step: [(n, PROMPTS[n], extra[n]) for n in some] for step, some in ARRIVALS.items()}


class Split:
    """One model's prefill node, and a way to start its decode nodes."""

    def __init__(self, family, folder):
        self.family, self.folder = family, folder
        self.prefill_node = self._start("kv_producer", enforce_eager=True)
        self.prefill(*PROMPTS)

    def _start(self, role, k=3, **options):
        model = checkpoints.target(self.family)
        spec = checkpoints.spec(self.family) | {"num_speculative_tokens": k}
        connector = file_connector.node(role, self.folder)
        return on_vllm_ascend(model, spec, kv_transfer_config=connector, **options)

    def prefill(self, *prompts):
        extra = {"kv_transfer_params": file_connector.FOR_PREFILL}
        for prompt in prompts:
            self.prefill_node.generate([prompt], max_tokens=1, extra_args=extra)

    def decode_node(self, **options):
        sizes = {"decode_cudagraph_capture_request_sizes": [4]}
        options = {"additional_config": RECOMPUTE, "compilation_config": sizes} | options
        return self._start("kv_consumer", **options)


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    split = Split("qwen3", tmp_path_factory.mktemp("kv"))
    with split.prefill_node:
        yield split


@pytest.fixture(scope="module")
def alone(split):
    with split.decode_node(alone=True) as engine:
        served = engine.run(serve, coming_and_going())
    assert served.lengths == {3} and all(step.is_all_in_graphs for step in served.steps)
    return served


@pytest.fixture(scope="module")
def decode_node(split):
    with split.decode_node() as engine:
        yield engine


def scheduler_bases(llm):
    return [base.__name__ for base in type(inside.scheduler(llm)).__mro__]


def test_arrivals_stay_in_graphs_while_the_length_changes(split, decode_node, alone):
    assert {"SpeculationMixin", "AsyncRecomputeScheduler"} <= {*decode_node.run(scheduler_bases)}
    assert "SpeculationMixin" in split.prefill_node.run(scheduler_bases)
    decode_node.run(inside.dictate_steps, LENGTHS)
    served = decode_node.run(serve, coming_and_going())
    assert served.replies == alone.replies and served.accepted > 0
    assert served.lengths == {0, 1, 2, 3}
    assert all(step.is_all_in_graphs for step in served.steps)
    joined = [step for step in served.steps if 0 < step.newcomers < len(step.rows)]
    assert any(step.rows[0] < 4 for step in joined)
    assert sum(step.newcomers == len(step.rows) for step in served.steps) == 2


def without_evening_out(llm):
    with upstream.temporarily(inside.scheduler(llm), _joiners=None):
        return serve(llm, coming_and_going())


@slow
def test_vllms_own_padding_would_take_arrivals_off_the_graphs(decode_node, alone):
    decode_node.run(inside.dictate_steps, [1])
    served = decode_node.run(without_evening_out)
    assert served.replies == alone.replies
    assert any(step.rows == [2, 2, 4] and not step.in_a_graph for step in served.steps)


def hold_back_a_request(llm, step):
    """The last request sits out two steps, as it would if its blocks had to wait for a transfer."""
    if step in (7, 11):
        scheduler = inside.scheduler(llm)
        scheduler.running[-1].next_decode_eligible_step = scheduler.current_step + 3


@slow
@pytest.mark.parametrize("lengths", [[1, 1, 3, 3, 3], [3, 3, 1, 1, 1]])
def test_a_request_that_sat_out_comes_back_in_a_graph(decode_node, alone, lengths):
    decode_node.run(inside.dictate_steps, lengths)
    served = decode_node.run(serve, {0: coming_and_going()[0]}, hold_back_a_request, 40)
    assert all(served.replies[name][:TOKENS] == alone.replies[name] for name in "01")
    assert "2112" in "".join(str(len(step.rows)) for step in served.steps)
    assert all(step.is_all_in_graphs for step in served.steps)


def steer(llm, ceiling):
    return llm.llm_engine.engine_core.engine_core.steer_speculation(ceiling)


def serve_and_count(llm, arrivals):
    return inside.count_reports(llm, lambda llm: serve(llm, arrivals))


@slow
def test_caps_steering_and_our_metrics_work_on_a_decode_node(decode_node, alone):
    decode_node.run(inside.dictate_steps, [3])
    served, counts = decode_node.run(serve_and_count, coming_and_going({4: {CAP: 0}, 5: {CAP: 0}}))
    assert served.replies == alone.replies and served.steps[-1].rows == [1, 1]
    assert counts["opted_out"] == 2 * (TOKENS - 1)
    assert counts[ACCEPTED[Source.METHOD]] == served.accepted > 0
    try:
        decode_node.run(steer, 1)
        served = decode_node.run(serve, coming_and_going())
    finally:
        decode_node.run(steer, 3)
    assert served.replies == alone.replies and served.accepted > 0
    assert served.lengths - {0} == {1} and all(step.is_all_in_graphs for step in served.steps)


@slow
def test_the_tuner_chooses_the_length_on_a_decode_node(decode_node, alone):
    decode_node.run(inside.dictate_steps, None)
    served = decode_node.run(serve, coming_and_going())
    assert served.replies == alone.replies and all(step.is_all_in_graphs for step in served.steps)
    assert decode_node.run(lambda llm: inside.scheduler(llm).planner.tuner.costs.fits)


def serve_in_two_blocks(llm, arrivals):
    pool = inside.scheduler(llm).kv_cache_manager.block_pool
    held = pool.get_new_blocks(pool.get_num_free_blocks() - 2)

    def release_at_the_end(llm, step):
        if held and step > 5 and not llm.llm_engine.has_unfinished_requests():
            pool.free_blocks(held)
            held.clear()

    return serve(llm, arrivals | {80: []}, release_at_the_end)


@slow
def test_a_recomputed_request_goes_on_where_it_stopped_and_finds_its_prediction(split, decode_node):
    long = [48 + n * n % 31 for n in range(BLOCK - 12)]  # Its reply needs a second block.
    split.prefill(long)
    decode_node.run(inside.dictate_steps, LENGTHS)
    whole = decode_node.run(serve, {0: [("long", long, {})]}, max_tokens=40).replies["long"]
    predicted = {"prediction": whole}
    served = decode_node.run(serve_in_two_blocks, {0: [(0, PROMPTS[0], {}), ("long", long, {})]})
    part = served.replies["long"]
    assert served.stop_reasons == {"0": None, "long": "recomputed"}
    assert 0 < len(part) < TOKENS and all(step.is_all_in_graphs for step in served.steps)
    assert decode_node.run(lambda llm: inside.scheduler(llm).planner.plans) == {}

    split.prefill(long + part)
    decode_node.run(inside.dictate_steps, [3])
    again = {0: [("rest", long + part, predicted)]}
    served, counts = decode_node.run(serve_and_count, again)
    assert part + served.replies["rest"] == whole[: len(part) + TOKENS]
    assert counts[ACCEPTED[Source.PREDICTION]] >= TOKENS // 2


def start_and_preempt(llm):
    """Returns the tokens of the last request, which has just lost its blocks."""
    engine, scheduler = llm.llm_engine, inside.scheduler(llm)
    extra = {"kv_transfer_params": file_connector.FOR_DECODE}
    for name in (0, 1):
        params = SamplingParams(temperature=0, max_tokens=3 * TOKENS, extra_args=extra)
        engine.add_request(str(name), {"prompt_token_ids": PROMPTS[name]}, params)
    for _ in range(7):
        engine.step()
    request = scheduler.running.pop()
    scheduler._preempt_request(request, 0.0)
    return list(request.all_token_ids)


@slow
def test_a_synchronous_node_stays_in_graphs_when_steered_and_when_a_request_resumes(split, alone):
    with split.decode_node(async_scheduling=False, k=7) as engine:
        assert {"SpeculationMixin", "RecomputeScheduler"} <= {*engine.run(scheduler_bases)}
        engine.run(inside.dictate_steps, LENGTHS)
        served = engine.run(serve, coming_and_going())
        assert served.replies == alone.replies and served.accepted > 0
        assert served.lengths >= {0, 1, 2, 3} and all(s.is_all_in_graphs for s in served.steps)

        engine.run(inside.dictate_steps, [7])
        assert engine.run(steer, 6) == (0, 6)  # That length has no graphs.
        served = engine.run(serve, {0: coming_and_going()[0]})
        assert max(served.lengths) == 5 and all(step.is_all_in_graphs for step in served.steps)

        engine.run(inside.dictate_steps, [1])
        split.prefill(engine.run(start_and_preempt))  # This stands for an offload to the host.
        served = engine.run(serve, {})
    assert all(served.replies[name][:TOKENS] == alone.replies[name] for name in "01")
    assert [step.rows for step in served.steps if step.newcomers] == [[2, 2]]
    assert all(step.is_all_in_graphs for step in served.steps)
