"""The one graph class runs on the host's runtime, which has torch-npu's interface and rules."""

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
from vllm_ascend_spec.ascend.runtime.emulator import audit
from vllm_ascend_spec.ascend.runtime.emulator import memory as host_memory
from vllm_ascend_spec.ascend.runtime.emulator import torch_api as host_runtime
from vllm_ascend_spec.ascend.runtime.emulator.audit import ContractError
from vllm_ascend_spec.ascend.runtime.graph import Graph


def new_graph():
    return runtime.current().torch_names()["cuda.CUDAGraph"]()


def captured(work):
    graph = new_graph()
    with runtime.current().torch_names()["cuda.graph"](graph):
        return graph, work()


def test_a_graph_replays_on_its_captured_addresses_and_reads_nothing_from_python():
    x, factor, counts = torch.ones(2), 3, audit.StepCounts()
    graph, y = captured(lambda: x * factor)
    x.fill_(2)
    captured_x, x, factor = x, torch.zeros(2), 100
    with audit.observe(counts):
        graph.replay()
    assert y.tolist() == (3 * captured_x).tolist() == [6, 6] and counts.launches == {"graph": 1}
    with pytest.raises(ContractError, match="under capture"):
        captured(y.tolist)


def test_a_later_graph_of_a_pool_overwrites_what_an_earlier_one_let_go():
    x, pool, graphs = torch.ones(4), host_runtime.graph_pool_handle(), [new_graph(), new_graph()]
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
    call = attention.sample_inputs["decode, head 64"](torch.float32)
    *arguments, lens = call.values()
    Graph.kv_lens = np.array(lens)
    graph, output = captured(lambda: attend(*arguments, kv_lens=[1, 1, 1]))
    return graph, output, call


def test_a_replay_attends_at_the_steps_lengths_and_checks_its_contracts(attending):
    graph, output, call = attending
    assert not torch.allclose(output, attention.formula(**call), atol=1e-4)
    graph.replay()
    assert torch.allclose(output, attention.formula(**call), atol=1e-4)
    call["mask"].fill_(True)
    with pytest.raises(ContractError, match="fully masked"):
        graph.replay()


def test_attention_is_issued_again_only_when_a_bound_is_outgrown_or_wasteful():
    call = attention.sample_inputs["decode, head 64"](torch.float32)
    query, keys, values, table, mask, *rest, _ = call.values()
    table, mask = table[:, :1].repeat(1, 16), torch.zeros(*mask.shape[:3], 2048, dtype=torch.bool)
    graph, _ = captured(lambda: attend(query, keys, values, table, mask, *rest, kv_lens=[9] * 3))

    def updates_at(*lens):
        Graph.kv_lens, counts = np.array(lens), audit.StepCounts()
        with audit.observe(counts):
            graph.replay()
        assert not counts.waits
        return counts.updates

    assert updates_at(1000, 500, 20) == 1
    assert updates_at(1128, 628, 148) == updates_at(900, 500, 20) == updates_at(1000, 500) == 0
    assert updates_at(1000, 629, 20) == 1
    assert updates_at(100, 100, 20) == 1
    assert [updates_at(2040, 9, 9), updates_at(2050, 9, 9)] == [1, 0]  # the mask has no more keys


@pytest.mark.parametrize("stream", ["main", "side"])
def test_an_update_and_a_replay_that_would_race_on_the_chip_are_refused(attending, stream):
    graph = attending[0]
    graph.replay()
    careless = host_runtime.current_stream() if stream == "main" else graph._update_stream()
    careless.wait_stream = lambda other: None
    try:
        with pytest.raises(ContractError, match="would race"):
            graph._update(Graph.kv_lens.tolist())
            graph.replay()
    finally:
        del careless.wait_stream


def test_an_update_on_other_tensors_is_refused(attending):
    graph = attending[0]
    group, issue = graph._calls[0]
    other = partial(issue.func, issue.args[0].clone(), *issue.args[1:], **issue.keywords)
    graph._calls[0] = group, other
    with pytest.raises(ContractError, match="same tensors"):
        graph.replay()


@cache
def vendors(name, module="__init__"):
    """Its definition under torch_npu.npu, from the wheel's source: importing that needs CANN."""
    path = vendor.torch_npu_folder() / f"npu/{module}.py"
    for node in ast.parse(path.read_text("utf-8")).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name:
            return node
        if isinstance(node, ast.ImportFrom) and node.level == 1 and node.module:
            names = {alias.name for alias in node.names}
            if names & {name, "*"} and (found := vendors(name, node.module)):
                return found
    return None


def member(definition, name):
    return next(node for node in definition.body if getattr(node, "name", None) == name)


TASK_GROUPS = [f"graph_task_{job}_{end}" for job in ("group", "update") for end in ("begin", "end")]


@pytest.mark.parametrize(
    "name", ["graph", "NPUGraph.replay", "Stream.wait_stream", "current_stream", *TASK_GROUPS]
)
def test_a_call_that_the_host_takes_is_one_that_torch_npu_takes(name):
    owner, _, method = name.partition(".")
    ours, theirs = getattr(host_runtime, owner), vendors(owner)
    if isinstance(theirs, ast.ClassDef):
        ours, theirs = getattr(ours, method, ours), member(theirs, method or "__init__")
    taken = [argument.arg for argument in theirs.args.args if argument.arg != "self"]
    offered = [each for each in inspect.signature(ours).parameters if each != "self"]
    assert offered == taken[: len(offered)] and len(taken) - len(theirs.args.defaults) <= len(
        offered
    )


def test_torch_npu_defines_all_that_the_device_uses_and_a_class_for_a_class():
    nodes = ast.walk(ast.parse(inspect.getsource(npu) + inspect.getsource(Graph)))
    used = {
        node.func.attr
        for node in nodes
        if isinstance(node, ast.Call)
        and ast.unparse(node.func).rpartition(".")[0].endswith("runtime")
    }
    assert len(used) > 5 and all(map(vendors, used)) and vendors("get_cann_version", "utils")
    for theirs, ours in RUNTIME_NAMES.items():
        is_class = theirs.rpartition(".")[2][0].isupper()  # libraries use those in annotations
        assert isinstance(vendors(ours), ast.ClassDef if is_class else ast.FunctionDef), ours
        assert not is_class or isinstance(getattr(host_runtime, ours), type)


def test_a_pool_hands_out_no_block_that_is_too_small_while_another_thread_frees(monkeypatch):
    """As gloo's threads do. Here one frees a small block in the midst of each search."""
    pool, search = host_memory.Pool(), host_memory.bisect_left
    small = [pool.holding(torch.zeros(1)) for _ in range(8)]
    large = [pool.holding(torch.zeros(64)) for _ in range(8)]
    addresses = {each.data_ptr() for each in large}
    large.clear()

    def interrupted(*args, **kwargs):
        place = search(*args, **kwargs)
        (thread := Thread(target=small.pop)).start()
        thread.join()
        return place

    monkeypatch.setattr(host_memory, "bisect_left", interrupted)
    taken = [pool.holding(torch.zeros(64)) for _ in range(8)]
    assert {each.data_ptr() for each in taken} == addresses
