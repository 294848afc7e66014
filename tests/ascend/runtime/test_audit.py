"""Tests what the audit counts as a wait or a launch on an NPU, and which calls it refuses."""

import pytest
import torch

from vllm_ascend_spec.ascend.runtime.emulator import audit, plain_operators, torch_api
from vllm_ascend_spec.ascend.runtime.emulator.audit import ContractError

DEVICE = torch.device("cpu")


def counted(work):
    """Returns the numbers of launches and of waits in `work`, which is given a device tensor."""
    x = torch.arange(4)
    counts = audit.StepCounts()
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
        lambda x: torch_api.Event().synchronize(),
    ],
)
def test_a_wait_is_counted(waits):
    assert counted(waits)[1] == 1


def test_views_and_host_work_are_free_and_a_queued_copy_is_one_launch():
    assert counted(lambda x: (x[1:].view(-1, 1), (torch.ones(3) + 1).tolist())) == (0, 0)
    assert counted(lambda x: x + x * 2) == (2, 0)
    assert counted(lambda x: x.to("cpu", non_blocking=True).tolist()) == (1, 0)


def table(x):
    return x.repeat(4, 4, 1)


# Each entry is a call, and words from the error that refuses it.
REFUSED = [
    (lambda x: x.nonzero(), "shape"),
    (lambda x: x[x > 1], "shape"),
    (lambda x: x.masked_select(x > 1), "shape"),
    (lambda x: x.unique(), "shape"),
    (lambda x: x.unique_consecutive(), "shape"),
    (lambda x: x.bincount(), "shape"),
    (lambda x: x.repeat_interleave(x), "shape"),
    (lambda x: x.sort(), "AICPU"),
    (lambda x: x.argsort(), "AICPU"),
    (lambda x: x.cumsum(0), "AICPU"),
    (lambda x: x >> 1, "right_shift"),
    (lambda x: x.int() << x.int(), "left_shift"),
    (lambda x: x.clone().__irshift__(1), "right_shift"),
    (lambda x: ~x, "AICPU"),
    (lambda x: x.index_add(0, x, x), "AICPU"),
    (lambda x: x.clone().scatter_(0, x, x), "AICPU"),
    (lambda x: x.masked_fill(x > 1, 0), "AICPU"),
    (lambda x: torch.searchsorted(x, x), "AICPU"),
    (lambda x: x.scatter_reduce(0, x, x, "sum"), "to the host and back"),
    (lambda x: x.float().scatter_reduce_(0, x, x.float(), "amax"), "to the host and back"),
    (lambda x: table(x)[x[:, None], x], "unlike or parted indices"),
    (lambda x: table(x)[x, :, x], "unlike or parted indices"),
    (lambda x: table(x)[x, :2], "copies all of a strided view"),
    (lambda x: x.index_fill(0, x, 0), "rewrites the whole tensor"),
    (lambda x: x.float() > -torch.inf, "infinite or rounded bound"),
    (lambda x: x.bfloat16() >= 0.1, "infinite or rounded bound"),
    (lambda x: x.int().add(x.int(), alpha=3), "wrong above"),
    (lambda x: x.int() // (x.int() + 1), "wrong above"),
    (lambda x: x.int() % 3, "wrong above"),
    (lambda x: torch.nn.functional.gelu(x.half()), "tanh"),
    (lambda x: x.double(), "float64"),
]


# In inference mode torch decomposes fewer operators, so the audit sees other names.
@pytest.mark.parametrize("inference", [True, False])
@pytest.mark.parametrize(("work", "why"), REFUSED)
def test_what_ascend_handles_badly_is_refused_in_a_step_and_in_a_graph(work, why, inference):
    x = torch.arange(4)
    with torch.inference_mode(inference):
        with pytest.raises(ContractError, match=why):
            counted(work)
        with pytest.raises(ContractError, match=why), torch_api.graph(torch_api.NPUGraph()):
            work(x)


def test_similar_calls_that_run_on_the_vector_cores_pass():
    def work(x):
        return [
            x.int().index_add(0, x, x.int()),
            x.repeat_interleave(x, output_size=6),
            table(x)[torch.broadcast_tensors(x[:, None], x)],
            table(x)[:, x, x],
            table(x)[x][:, :2],
            x.float().argsort(),
            x.float() > 0.5,
            x.int() // 3,
            x // (x + 1),
            x % 3,
            ~(x > 1),
        ]

    with torch.inference_mode():
        assert counted(work)[1] == 0


def test_host_and_device_tensors_do_not_mix():
    with pytest.raises(ContractError, match="mixes host and device"):
        counted(lambda x: x + torch.ones(4))


def test_an_operator_that_the_table_does_not_cover_is_noted_and_runs(monkeypatch):
    monkeypatch.setattr(plain_operators, "unlisted", set())
    assert counted(lambda x: (x.float().sin(), x.abs())) == (3, 0)
    assert plain_operators.unlisted == {("sin", torch.float32), ("abs", torch.int64)}
