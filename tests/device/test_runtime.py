"""The one graph class runs on the host's runtime, which has torch-npu's interface and rules."""

import ast
import inspect
from functools import cache

import pytest
import torch

from tests.support import vendor
from vllm_ascend_spec import device
from vllm_ascend_spec.device import audit, host_runtime, npu
from vllm_ascend_spec.device.audit import ContractError
from vllm_ascend_spec.device.base import RUNTIME_NAMES
from vllm_ascend_spec.device.graph import Graph
from vllm_ascend_spec.operators.attention import attention


def captured(work):
    names = device.current().torch_names()
    graph = names["cuda.CUDAGraph"]()
    with names["cuda.graph"](graph):
        return graph, work()


def test_a_graph_replays_on_its_captured_addresses_and_reads_nothing_from_python():
    x, factor, counts = torch.ones(2), 3, audit.StepCounts()
    graph, y = captured(lambda: x * factor)
    x.fill_(2)
    x, factor = torch.zeros(2), 100
    with audit.observe(counts):
        graph.replay()
    assert y.tolist() == [6, 6] and counts.launches == {"graph": 1}
    with pytest.raises(ContractError, match="under capture"):
        captured(y.tolist)


@pytest.fixture
def attending():
    call = attention.trials["decode, head 64"](torch.float32)
    *arguments, Graph.kv_lens = call.values()
    graph, output = captured(lambda: attention(*arguments, actual_seq_lengths_kv=[1, 1, 1]))
    return graph, output, call


def test_a_replay_attends_at_the_steps_lengths_and_checks_its_contracts(attending):
    graph, output, call = attending
    assert not torch.allclose(output, attention.formula(**call), atol=1e-4)
    graph.replay()
    assert torch.allclose(output, attention.formula(**call), atol=1e-4)
    call["mask"].fill_(True)
    with pytest.raises(ContractError, match="fully masked"):
        graph.replay()


def test_a_replay_that_would_hang_or_race_on_the_chip_is_refused(attending):
    graph = attending[0]
    graph.replay()
    with pytest.raises(ContractError, match="hang"):
        graph.captured.replay()
    with pytest.raises(ContractError, match="race"):
        graph.captured.update([{}])
    with pytest.raises(ContractError, match="auto_dispatch_capture"):
        host_runtime.NPUGraph().update([{}])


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


@pytest.mark.parametrize(
    "name", ["graph", "NPUGraph.update", "NPUGraph.replay", "Stream.wait_stream", "current_stream"]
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


def test_what_the_graph_reads_is_state_that_torch_npu_keeps():
    def state(name):
        nodes = [n for n in ast.walk(vendors(name, "graphs")) if isinstance(n, ast.Attribute)]
        return {node.attr for node in nodes if isinstance(node.ctx, ast.Store)}

    assert vars(host_runtime.NPUGraph()).keys() - {"_is_updated"} <= state("NPUGraph")
    assert {"graph_dispatch_records", "update_stream"} <= state("_GraphDispatchMode")


def test_torch_npu_defines_all_that_the_device_uses_and_a_class_for_a_class():
    nodes = ast.walk(ast.parse(inspect.getsource(npu)))
    used = {
        node.func.attr
        for node in nodes
        if isinstance(node, ast.Call)
        and ast.unparse(node.func).rpartition(".")[0] == "self.runtime"
    }
    assert len(used) > 5 and all(map(vendors, used)) and vendors("get_cann_version", "utils")
    for theirs, ours in RUNTIME_NAMES.items():
        is_class = theirs.rpartition(".")[2][0].isupper()  # libraries use those in annotations
        assert isinstance(vendors(ours), ast.ClassDef if is_class else ast.FunctionDef), ours
        assert not is_class or isinstance(getattr(host_runtime, ours), type)
