"""Tests `Graph` on the CPU back end, and that the back end has torch-npu's interface and rules."""

import ast
import inspect
from functools import cache, partial
from threading import Thread

import numpy as np
import pytest
import torch

from tests.support import vendor
from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.ops.operators.attention import attend, attention
from vllm_ascend_spec.ascend.runtime import npu
from vllm_ascend_spec.ascend.runtime.base import RUNTIME_NAMES
from vllm_ascend_spec.ascend.runtime.emulator import audit, memory, torch_api
from vllm_ascend_spec.ascend.runtime.emulator.audit import ContractError
from vllm_ascend_spec.ascend.runtime.graph import Graph, LatestBatch


def new_graph():
    return runtime.current().torch_names()["cuda.CUDAGraph"]()


def captured(work):
    """Captures `work` as vLLM would, and returns the graph and the result."""
    graph = new_graph()
    with runtime.current().torch_names()["cuda.graph"](graph):
        return graph, work()


def test_a_graph_replays_on_its_captured_addresses_and_reads_nothing_from_python():
    x = torch.ones(2)
    factor = 3
    counts = audit.StepCounts()
    graph, y = captured(lambda: x * factor)
    x.fill_(2)
    captured_x = x
    # The replay must see neither of these.
    x = torch.zeros(2)
    factor = 100
    with audit.observe(counts):
        graph.replay()
    assert y.tolist() == (3 * captured_x).tolist() == [6, 6]
    assert counts.launches == {"graph": 1}
    with pytest.raises(ContractError, match="under capture"):
        captured(y.tolist)


def test_a_later_graph_of_a_pool_overwrites_what_an_earlier_one_let_go():
    x = torch.ones(4)
    pool = torch_api.graph_pool_handle()
    graphs = [new_graph(), new_graph()]
    with graphs[0].capture(pool):
        let_go = runtime.current().weak_ref(x * 2)
    with graphs[1].capture(pool):
        kept = x * 3
    graphs[0].replay()
    assert let_go.tolist() == kept.tolist() == [2] * 4


def test_a_replay_that_would_read_freed_memory_is_refused():
    inputs = [torch.ones(2)]
    graph, _ = captured(lambda: inputs[0] * 3)
    inputs[0] = torch.ones(2)
    with pytest.raises(ContractError, match="freed memory"):
        graph.replay()


@pytest.fixture
def attending():
    """A graph of one attention call, its output, and the call's arguments.

    The graph is captured with wrong KV lengths, so that the first replay has to update them.
    """
    call = attention.sample_inputs["decode, head 64"](torch.float32)
    *arguments, lens = call.values()
    latest = LatestBatch(np.array(lens))
    graph, output = captured(lambda: attend(*arguments, kv_lens=[1, 1, 1], latest=latest))
    return graph, output, call


def test_a_replay_attends_at_the_steps_lengths_and_checks_its_contracts(attending):
    graph, output, call = attending
    assert not torch.allclose(output, attention.formula(**call), atol=1e-4)
    graph.replay()
    assert torch.allclose(output, attention.formula(**call), atol=1e-4)
    call["mask"].fill_(True)
    with pytest.raises(ContractError, match="fully masked"):
        graph.replay()


def test_a_replay_takes_the_lengths_that_it_is_given_over_its_builders():
    call = attention.sample_inputs["decode, head 64"](torch.float32)
    *arguments, lens = call.values()
    stale = LatestBatch(np.ones(3, dtype=int))
    graph, output = captured(lambda: attend(*arguments, kv_lens=[1, 1, 1], latest=stale))
    graph.replay()
    assert not torch.allclose(output, attention.formula(**call), atol=1e-4)
    graph.replay(np.array(lens))
    assert torch.allclose(output, attention.formula(**call), atol=1e-4)


def test_attention_is_issued_again_only_when_a_bound_is_outgrown_or_wasteful():
    call = attention.sample_inputs["decode, head 64"](torch.float32)
    query, keys, values, table, mask, *rest, _ = call.values()
    table = table[:, :1].repeat(1, 16)
    mask = torch.zeros(*mask.shape[:3], 2048, dtype=torch.bool)
    arguments, latest = (query, keys, values, table, mask, *rest), LatestBatch()
    graph, _ = captured(lambda: attend(*arguments, kv_lens=[9] * 3, latest=latest))

    def updates_at(*lens):
        latest.kv_lens = np.array(lens)
        counts = audit.StepCounts()
        with audit.observe(counts):
            graph.replay()
        assert not counts.waits
        return counts.updates

    assert updates_at(1000, 500, 20) == 1
    assert updates_at(1128, 628, 148) == updates_at(900, 500, 20) == updates_at(1000, 500) == 0
    assert updates_at(1000, 629, 20) == 1
    assert updates_at(100, 100, 20) == 1
    # The mask covers a KV length of 2048, so an update could not raise the bound any further.
    assert [updates_at(2040, 9, 9), updates_at(2050, 9, 9)] == [1, 0]


@pytest.mark.parametrize("stream", ["main", "side"])
def test_an_update_and_a_replay_that_would_race_on_the_chip_are_refused(attending, stream):
    graph = attending[0]
    graph.replay()
    careless = torch_api.current_stream() if stream == "main" else graph._update_stream()
    careless.wait_stream = lambda other: None
    try:
        with pytest.raises(ContractError, match="would race"):
            graph.update(attending[2]["actual_seq_lengths_kv"])
            graph.replay()
    finally:
        del careless.wait_stream


def test_an_update_on_other_tensors_is_refused(attending):
    graph = attending[0]
    group, issue, host_arguments = graph._calls[0]
    other = partial(issue.func, issue.args[0].clone(), *issue.args[1:], **issue.keywords)
    graph._calls[0] = group, other, host_arguments
    with pytest.raises(ContractError, match="same tensors"):
        graph.replay()


@cache
def vendor_definition(name, module="__init__"):
    """Returns the syntax tree that defines `torch_npu.npu.<name>`, or None.

    It parses the wheel's source, because importing torch_npu needs CANN.
    """
    path = vendor.torch_npu_folder() / f"npu/{module}.py"
    for node in ast.parse(path.read_text("utf-8")).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name:
            return node
        if isinstance(node, ast.ImportFrom) and node.level == 1 and node.module:
            names = {alias.name for alias in node.names}
            if names & {name, "*"} and (found := vendor_definition(name, node.module)):
                return found
    return None


def member(definition, name):
    return next(node for node in definition.body if getattr(node, "name", None) == name)


TASK_GROUPS = [f"graph_task_{job}_{end}" for job in ("group", "update") for end in ("begin", "end")]


@pytest.mark.parametrize(
    "name", ["graph", "NPUGraph.replay", "Stream.wait_stream", "current_stream", *TASK_GROUPS]
)
def test_a_call_that_the_emulator_takes_is_one_that_torch_npu_takes(name):
    owner, _, method = name.partition(".")
    ours, theirs = getattr(torch_api, owner), vendor_definition(owner)
    if isinstance(theirs, ast.ClassDef):
        ours, theirs = getattr(ours, method, ours), member(theirs, method or "__init__")
    taken = [argument.arg for argument in theirs.args.args if argument.arg != "self"]
    offered = [each for each in inspect.signature(ours).parameters if each != "self"]
    num_required = len(taken) - len(theirs.args.defaults)
    assert offered == taken[: len(offered)]
    assert num_required <= len(offered)


def test_torch_npu_defines_all_that_the_device_uses_and_a_class_for_a_class():
    nodes = ast.walk(ast.parse(inspect.getsource(npu) + inspect.getsource(Graph)))
    used = {
        node.func.attr
        for node in nodes
        if isinstance(node, ast.Call)
        and ast.unparse(node.func).rpartition(".")[0].endswith("runtime")
    }
    assert len(used) > 5
    assert all(map(vendor_definition, used))
    assert vendor_definition("get_cann_version", "utils")
    for theirs, ours in RUNTIME_NAMES.items():
        # A class must stay a class, because libraries use it in annotations.
        is_class = theirs.rpartition(".")[2][0].isupper()
        assert isinstance(vendor_definition(ours), ast.ClassDef if is_class else ast.FunctionDef), (
            ours
        )
        assert not is_class or isinstance(getattr(torch_api, ours), type)


def test_a_pool_hands_out_no_block_that_is_too_small_while_another_thread_frees(monkeypatch):
    """gloo frees tensors on its own threads. Here a thread frees a small block in each search."""
    pool = memory.Pool()
    search = memory.bisect_left
    small = [pool.allocate_copy(torch.zeros(1)) for _ in range(8)]
    large = [pool.allocate_copy(torch.zeros(64)) for _ in range(8)]
    addresses = {each.data_ptr() for each in large}
    large.clear()

    def interrupted(*args, **kwargs):
        place = search(*args, **kwargs)
        thread = Thread(target=small.pop)
        thread.start()
        thread.join()
        return place

    monkeypatch.setattr(memory, "bisect_left", interrupted)
    taken = [pool.allocate_copy(torch.zeros(64)) for _ in range(8)]
    assert {each.data_ptr() for each in taken} == addresses
