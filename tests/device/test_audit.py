"""The host's model of an NPU: what counts as a wait or a launch, and what a graph may do."""

from types import SimpleNamespace

import pytest
import torch

from vllm_ascend_spec.device import audit, host_runtime
from vllm_ascend_spec.device.contracts import ContractError
from vllm_ascend_spec.device.detect import choose
from vllm_ascend_spec.device.host import HostDevice
from vllm_ascend_spec.device.npu import RUNTIME_NAMES, NpuDevice

DEVICE = torch.device("cpu")


def counted(work):
    x, counts = torch.arange(4), audit.StepCounts()
    with audit.observe(counts):
        work(x)
    return counts.launches.total(), counts.waits.total()


@pytest.mark.parametrize(
    "waits",
    [
        lambda x: x.tolist(),
        lambda x: x[0].item(),
        lambda x: x.cpu(),
        lambda x: [1, 2][x[1]],
        lambda x: 1 if x[0] else 0,
        lambda x: torch.tensor([1], device=DEVICE),
        lambda x: x.copy_(torch.zeros(4)),
        lambda x: x[[0, 1]],
        lambda x: host_runtime.Event().synchronize(),
    ],
)
def test_a_wait_is_counted(waits):
    assert counted(waits)[1] == 1


def test_views_and_host_work_are_free_and_a_queued_copy_is_one_launch():
    assert counted(lambda x: (x[1:].view(-1, 1), (torch.ones(3) + 1).tolist())) == (0, 0)
    assert counted(lambda x: x + x * 2) == (2, 0)
    assert counted(lambda x: x.to("cpu", non_blocking=True).tolist()) == (1, 0)


@pytest.mark.parametrize(
    ("work", "why"),
    [
        (lambda x: x.nonzero(), "shape"),
        (lambda x: x[x > 1], "shape"),
        (lambda x: x.masked_select(x > 1), "shape"),
        (lambda x: x.unique(), "shape"),
        (lambda x: x.unique_consecutive(), "shape"),
        (lambda x: x.bincount(), "shape"),
        (lambda x: x.repeat_interleave(x), "shape"),
        (lambda x: x.sort(), "control CPU"),
        (lambda x: x.cumsum(0), "control CPU"),
        (lambda x: x.double(), "float64"),
        (lambda x: x + torch.ones(4), "mixes host and device"),
    ],
)
def test_an_operator_that_ascend_handles_badly_is_refused(work, why):
    with pytest.raises(ContractError, match=why):
        counted(work)


def test_a_graph_replays_on_its_captured_addresses_and_reads_nothing_from_python():
    graph, x, factor = host_runtime.Graph(), torch.ones(2), 3
    with host_runtime.capture(graph):
        y = x * factor
    x.fill_(2)
    x, factor = torch.zeros(2), 100
    assert counted(lambda _: graph.replay()) == (1, 0)
    assert y.tolist() == [6, 6]
    with pytest.raises(ContractError, match="under capture"), host_runtime.capture(graph):
        y.tolist()


def test_a_class_of_torch_is_replaced_by_a_class():
    """Libraries that are imported later use these names in annotations."""
    npu = object.__new__(NpuDevice)
    npu._npu = SimpleNamespace(**dict.fromkeys(RUNTIME_NAMES.values(), object))
    for names in (HostDevice().torch_names(), npu.torch_names()):
        classes = [name for name in names if name.rpartition(".")[2][0].isupper()]
        assert classes and all(isinstance(names[name], type) for name in classes)


def test_the_device_layer_gives_way_unless_it_is_forced():
    assert choose("auto", {}, has_npu=True, has_torch_npu=True) == "npu"
    assert choose("auto", {}, has_npu=False, has_torch_npu=True) == "host"
    assert choose("auto", {"cuda": False}, has_npu=False, has_torch_npu=False) is None
    assert choose("auto", {"ascend": True}, has_npu=True, has_torch_npu=True) is None
    assert choose("host", {"cuda": False}, has_npu=False, has_torch_npu=False) == "host"
    assert choose("off", {}, has_npu=True, has_torch_npu=True) is None


@pytest.mark.parametrize(
    ("facts", "remedy"),
    [
        (("auto", {}, True, False), "torch-npu is not installed"),
        (("npu", {}, False, True), "Install the Ascend driver"),
        (("npu", {"ascend": True}, True, True), "VLLM_PLUGINS"),
    ],
)
def test_an_npu_never_silently_becomes_the_cpu(facts, remedy):
    with pytest.raises(ValueError, match=remedy):
        choose(*facts)
