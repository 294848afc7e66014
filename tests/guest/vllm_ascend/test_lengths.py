"""A changing draft length on vllm-ascend's own runner gives the tokens of vllm-ascend alone."""

import dataclasses
import logging
import random
from collections import Counter
from functools import cache

import pytest
import torch
from vllm.sampling_params import StructuredOutputsParams

from tests.support import inside
from tests.support.engines import EngineError
from tests.support.vendor_engine import checkpoints, deepseek_v4, on_vllm_ascend
from tests.support.vendor_engine.operators import recurrent
from vllm_ascend_spec import upstream
from vllm_ascend_spec.guest import options, recurrent_kernels, recurrent_probe
from vllm_ascend_spec.guest.recurrent_kernels import Layer, wrong_operators
from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.speculation.config import spec_config

slow = pytest.mark.slow


def prompts_of(*sizes):
    return [random.Random(size).choices(checkpoints.ALPHABET, k=size) for size in sizes]


# Three requests pad the graph for four, and the last of them goes on alone.
SHORT = prompts_of(21, 26, 33), [{"max_tokens": n} for n in (16, 20, 30)]
# Each reply crosses into a new block of 128 tokens.
CROSSING = prompts_of(119, 122), [{"max_tokens": 20}] * 2
# After a hit, a head computes the last block again, so there have to be two.
LONG = prompts_of(262), [{"max_tokens": 16}]
RISING_AND_FALLING = [3, 0, 3, 1, 2, 0, 0, 3, 2]


def greedy(params):
    return [{"temperature": 0, "ignore_eos": True} | own for own in params]


@cache
def replies_alone(family):
    with on_vllm_ascend(checkpoints.target(family), alone=True, enforce_eager=True) as engine:
        return [
            engine.generate(prompts, greedy(params)).tokens
            for prompts, params in (SHORT, CROSSING, LONG)
        ]


def with_us(family, method=None, spec=(), **engine):
    spec = checkpoints.spec(family, method) | {"adaptive_length": True} | dict(spec)
    return on_vllm_ascend(checkpoints.target(family), spec, **engine)


def watch_steps(worker):
    """Returns how often each kind of decode step has run since the last call. A kind is the rows of
    each request, or None for an uneven batch, and the graph's mode."""
    manager = worker.model_runner.cudagraph_manager

    def dispatch(original, requests, tokens, rows, *args, max_query_len=None, **kwargs):
        graph = original(requests, tokens, rows, *args, max_query_len=max_query_len, **kwargs)
        if max_query_len:
            manager.steps[rows, graph.cg_mode.name] += 1
        return graph

    if not hasattr(manager, "steps"):
        upstream.decorate(manager, "dispatch", dispatch)
    steps, manager.steps = getattr(manager, "steps", None), Counter()
    return steps


def watched(llm, work, *args):
    llm.collective_rpc(watch_steps)
    return work(llm, *args), set(llm.collective_rpc(watch_steps)[0])


def generate(engine, case, lengths=RISING_AND_FALLING, caps=None):
    prompts, params = case
    if caps:
        params = [
            own | {"extra_args": {"num_speculative_tokens": cap}}
            for own, cap in zip(params, caps, strict=True)
        ]
    engine.run(inside.dictate_steps, lengths)
    return engine.run(watched, inside.generate, prompts, greedy(params))


def steer(llm, ceiling):
    return llm.llm_engine.engine_core.engine_core.steer_speculation(ceiling)[1]


def assert_follows_lengths(engine, family, mode="FULL"):
    run, steps = generate(engine, SHORT)
    assert run.tokens == replies_alone(family)[0]
    assert 0 < run.accepted < run.drafted
    assert steps == {(rows, mode) for rows in (1, 2, 3, 4)}


def assert_follows_caps(engine, family):
    run, steps = generate(engine, SHORT, [3, 3, 1], caps=[0, 3, 2])
    assert run.tokens == replies_alone(family)[0] and run.accepted
    assert None in {rows for rows, _ in steps}


@pytest.fixture(scope="module", params=checkpoints.FAMILIES)
def served(request):
    with with_us(request.param, enable_prefix_caching=True) as engine:
        yield engine, request.param


@slow
def test_lengths_rise_and_fall_in_graphs(served):
    assert_follows_lengths(*served)


@slow
def test_a_grammar_and_penalties_keep_the_platforms_graphs():
    grammar = {"structured_outputs": StructuredOutputsParams(regex="[@-O]{3}x[@-O]{20}")}
    params = [own | {"max_tokens": 12} for own in (grammar, {"repetition_penalty": 1.2})]
    with with_us("qwen3") as engine:
        run, steps = generate(engine, (SHORT[0][:2], params), [3])
    assert run.outputs[0].outputs[0].text[3] == "x" and run.drafted
    assert steps == {(4, "FULL")}


@slow
def test_each_request_may_have_its_own_cap(served):
    assert_follows_caps(*served)


@slow
def test_steering_lowers_the_length_and_stays_in_graphs(served):
    engine, family = served
    try:
        assert engine.run(steer, 1) == 1
        run, steps = generate(engine, SHORT, [3])
    finally:
        engine.run(steer, 3)
    assert run.tokens == replies_alone(family)[0] and run.accepted
    assert steps == {(2, "FULL")}


def generate_in_the_prompts_blocks(llm, prompts, params):
    """Once every request runs, all but one of the free blocks are taken away."""
    scheduler, held = inside.scheduler(llm), []
    pool = scheduler.kv_cache_manager.block_pool

    def schedule(*args, original=scheduler.schedule, **kwargs):
        if len(scheduler.running) == len(prompts) and not held:
            held.extend(pool.get_new_blocks(pool.get_num_free_blocks() - 1))
        return original(*args, **kwargs)

    try:
        with upstream.temporarily(scheduler, schedule=schedule):
            return inside.generate(llm, prompts, params)
    finally:
        pool.free_blocks(held)


@slow
def test_a_preempted_request_goes_on_under_changing_lengths(served):
    engine, family = served
    prompts, params = CROSSING
    engine.run(inside.dictate_steps, RISING_AND_FALLING)
    run = engine.run(generate_in_the_prompts_blocks, prompts, greedy(params))
    assert run.counters["num_preemptions"] and run.accepted
    assert run.tokens == replies_alone(family)[1]


@slow
def test_a_request_goes_on_from_a_cached_prefix_under_changing_lengths(served):
    engine, family = served
    (first, _), (second, steps) = generate(engine, LONG), generate(engine, LONG)
    assert second.outputs[0].num_cached_tokens and second.accepted
    assert first.tokens == second.tokens == replies_alone(family)[2]
    assert {mode for _, mode in steps} == {"FULL"}


@slow
def test_without_our_patch_shorter_mla_graphs_go_wrong():
    def leave_out():
        upstream.give_mla_graphs_their_own_rows = lambda runner: None

    with with_us("deepseek", before_start=leave_out) as engine:
        assert generate(engine, SHORT, [3])[0].tokens == replies_alone("deepseek")[0]
        with pytest.raises(EngineError, match="ContractError"):
            generate(engine, SHORT)


BREAKABLE = {"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"}  # Other piecewise graphs need CANN's compiler.


def graphs(mode):
    sizes = {"prefill_cudagraph_capture_token_sizes": [4, 16]}
    return {"compilation_config": {"cudagraph_mode": mode} | sizes, "env": BREAKABLE}


@slow
@pytest.mark.parametrize(
    ("family", "given", "mode"),
    [
        pytest.param("deepseek", {"method": "eagle3"}, "FULL", id="mla-eagle3"),
        pytest.param("deepseek", {"method": "dflash"}, "FULL", id="mla-dflash"),
        pytest.param("deepseek", {"method": "ngram"}, "FULL", id="mla-ngram"),
        pytest.param("deepseek", {"spec": {"enforce_eager": True}}, "FULL", id="mla-eager-head"),
        pytest.param("deepseek", graphs("FULL"), "FULL", id="mla-full"),
        pytest.param("deepseek", graphs("PIECEWISE"), "PIECEWISE", id="mla-piecewise"),
        pytest.param("deepseek", {"enforce_eager": True}, "NONE", id="mla-eager"),
        pytest.param("qwen3", graphs("FULL"), "FULL", id="gqa-full"),
        pytest.param("qwen3.5", {"async_scheduling": False}, "FULL", id="recurrent-sync"),
    ],
)
def test_lengths_change_under_other_drafters_and_graphs(family, given, mode):
    with with_us(family, **given) as engine:
        assert_follows_lengths(engine, family, mode)
        assert_follows_caps(engine, family)


def shards_sequences(worker):
    from vllm_ascend.utils import enable_sp

    return enable_sp(worker.vllm_config)


@slow
@pytest.mark.parametrize("family", ["deepseek", "glm5", "qwen3.5"])
def test_lengths_change_under_sequence_parallelism(family):
    """Graphs of 1 and of 3 tokens do not divide among the ranks."""
    ranks = {"tensor_parallel_size": 2, "enable_expert_parallel": family != "qwen3.5"}
    with with_us(family, additional_config={"enable_flashcomm1": True}, **ranks) as engine:
        assert engine.run(lambda llm: llm.collective_rpc(shards_sequences)) == [True, True]
        assert_follows_lengths(engine, family)
        assert_follows_caps(engine, family)


def distance(run, other):
    """Returns the largest error of any token's logits. Each is a mean over the vocabulary."""

    def logits(run):
        replies = (output.outputs[0].logprobs for output in run.outputs)
        rows = [[row[token].logprob for token in sorted(row)] for reply in replies for row in reply]
        return torch.tensor(rows)

    errors = logits(run) - logits(other)
    return float((errors - errors.median(dim=1, keepdim=True).values).abs().mean(dim=1).max())


@slow
def test_deepseek_v4_computes_the_same_under_changing_lengths():
    """The replies complete groups of 4 and of 128 tokens, and the longest leaves its window."""
    prompts = [[token % deepseek_v4.VOCAB for token in each] for each in prompts_of(9, 30, 119)]
    params = [{"max_tokens": n, "logprobs": deepseek_v4.VOCAB} for n in (14, 18, 28)]
    with deepseek_v4.engine(alone=True, enforce_eager=True) as engine:
        alone = engine.generate(prompts, greedy(params))
        edited = engine.generate([*prompts[:2], [0, *prompts[2][1:]]], greedy(params))
    spec = {"method": "mtp", "num_speculative_tokens": 3, "adaptive_length": True}
    with deepseek_v4.engine(spec, enable_prefix_caching=False) as engine:
        even, steps = generate(engine, (prompts, params))
        uneven, _ = generate(engine, (prompts, params), [3, 3, 1], caps=[0, 3, 2])
    assert steps == {(rows, "FULL") for rows in (1, 2, 3, 4)}
    for run in (even, uneven):
        assert run.tokens == alone.tokens and 0 < run.accepted < run.drafted
        assert distance(run, alone) < 0.01
    assert distance(edited, alone) > 0.01


# The probe of the recurrent kernels.

OLDER_KERNEL = {recurrent.KERNEL_VARIABLE: "older"}


def settings_of(llm):
    return spec_config(llm.llm_engine.vllm_config)


def rows_with_graphs(worker):
    return {graph.uniform_token_count for graph in worker.model_runner.cudagraph_manager.graphs}


def assert_stays_fixed(engine):
    assert "recurrent_gated_delta_rule" in engine.run(settings_of).fixed_length_reason
    assert engine.run(steer, 1) == 3
    run, steps = generate(engine, SHORT, caps=[0, 3, 2])
    assert run.tokens == replies_alone("qwen3.5")[0] and run.accepted
    assert steps == {(4, "FULL")}
    assert all(rows == {4} for rows in engine.run(lambda llm: llm.collective_rpc(rows_with_graphs)))
    engine.run(lambda llm: llm.llm_engine.vllm_config.__post_init__())  # as a server's engine does


def test_with_an_older_recurrent_kernel_the_length_stays_fixed(tmp_path):
    log = tmp_path / "log"

    def keep_log():
        logger.addFilter(logging.FileHandler(log).emit)  # vLLM's set-up would drop a handler.

    with with_us("qwen3.5", env=OLDER_KERNEL, before_start=keep_log) as engine:
        assert_stays_fixed(engine)
    (line,) = [line for line in log.read_text().splitlines() if "fla_npu" in line]
    assert "exactly 3 draft tokens" in line and "Upgrade" in line


@slow
def test_an_older_kernel_on_one_rank_fixes_the_length_on_all():
    def age_rank_1():
        older = recurrent.KERNELS["older"]
        recurrent.KERNELS["newer"] = lambda *step: torch.distributed.get_rank() and older(*step)

    with with_us("qwen3.5", tensor_parallel_size=2, before_start=age_rank_1) as engine:
        assert_stays_fixed(engine)


@slow
def test_without_the_probe_an_older_kernel_gives_wrong_tokens():
    def leave_out():
        recurrent_probe.probe = lambda config, device: None

    with with_us("qwen3.5", env=OLDER_KERNEL, before_start=leave_out) as engine:
        assert generate(engine, SHORT, [3])[0].tokens == replies_alone("qwen3.5")[0]
        assert generate(engine, SHORT)[0].tokens != replies_alone("qwen3.5")[0]


def from_a_row_of_this_step(operator, rows_of):
    """Returns a kernel that fails quietly: it starts no later than the new step's last row."""

    def clamped(*args, num_accepted_tokens, **kwargs):
        accepted = num_accepted_tokens.minimum(rows_of(kwargs))
        return operator(*args, num_accepted_tokens=accepted, **kwargs)

    return clamped


def probe_with_each_fault(llm, max_rows, dtype, tolerance):
    from vllm_ascend.attention import gdn

    recurrent_kernels._TOLERANCE = tolerance
    layer = Layer(max_rows, 128, 128, 2, 4, dtype, dtype, torch.float32)
    found = [list(wrong_operators(layer, torch.device("cpu")))]
    for name, rows_of in {
        "causal_conv1d_update": lambda kwargs: kwargs["query_start_loc"].diff(),
        "recurrent_gated_delta_rule": lambda kwargs: kwargs["actual_seq_lengths"][1:],
    }.items():
        faulty = from_a_row_of_this_step(getattr(gdn, name), rows_of)
        with upstream.temporarily(gdn, **{name: faulty}):
            found.append(list(wrong_operators(layer, torch.device("cpu"))))
    return found


@pytest.fixture(scope="module")
def beside_the_wheel():
    """A process that has imported vllm-ascend."""
    with on_vllm_ascend(checkpoints.target("qwen3"), enforce_eager=True) as engine:
        yield engine


@slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("max_rows", [2, 4, 16])
def test_the_probe_names_an_operator_that_starts_from_a_wrong_state(
    beside_the_wheel, max_rows, dtype
):
    for tolerance in (0.01, 0.2):  # The probe's own lies well between these.
        found = beside_the_wheel.run(probe_with_each_fault, max_rows, dtype, tolerance)
        assert found == [[], ["causal_conv1d_update"], ["recurrent_gated_delta_rule"]]


# The tables.


def keys_of_additional_config(llm):
    from vllm_ascend import ascend_config

    def keys(cls, prefix):
        for field in filter(lambda field: field.init, dataclasses.fields(cls)):
            # The types of some are strings, or Any, so a nested class is found by its field's name.
            nested = classes.get(field.name.replace("_", ""))
            name = prefix + field.name
            yield from keys(nested, f"{name}.") if nested else [name]

    classes = {
        name.lower(): cls
        for name, cls in vars(ascend_config).items()
        if dataclasses.is_dataclass(cls)
    }
    classes["sharedengram"] = ascend_config.SharedEngramConfig
    return list(keys(ascend_config.AscendConfig, ""))


@slow
def test_every_key_of_additional_config_is_harmless_or_has_its_reason(beside_the_wheel):
    keys = beside_the_wheel.run(keys_of_additional_config)
    assert set(options.REASONS) - set(keys) == {"enable_kvpp"}  # which becomes `kvpp_config`
    hazards = {key: options.hazard({key: 2}) for key in keys}
    assert {key for key, hazard in hazards.items() if hazard} == set(options.REASONS) & set(keys)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"enable_fused_mc2": 1, "scheduler_config": {"enable_balance_scheduling": True}}, None),
        ({"ascend_compilation_config": {"enable_static_kernel": "false"}}, None),
        ({"ascend_compilation_config": {"enable_static_kernel": "true"}}, "ceiling's length"),
        ({"finegrained_tp_config": {"oproj_tensor_parallel_size": 1}}, None),
        ({"finegrained_tp_config": {"oproj_tensor_parallel_size": 1.0}}, None),
        ({"finegrained_tp_config": {"oproj_tensor_parallel_size": "2"}}, "without a graph"),
        ({"sparse_kv_offload_config": {"enabled": False, "store_port_base": 9000}}, None),
        ({"a_later_releases_key": [1]}, "untried with a_later_releases_key"),
    ],
)
def test_only_a_key_that_is_on_fixes_the_length(given, words):
    hazard = options.hazard(given)
    assert words in hazard if words else hazard is None
