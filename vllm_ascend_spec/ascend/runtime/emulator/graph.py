"""Emulates torch_npu's ACL graphs on a CPU.

Capture records each device operator as a task on fixed addresses, and replay runs the tasks again.
What would go wrong on an NPU raises ContractError: a value that passes through Python during
capture, a replay on freed memory, or a replay that races with an update. Graphs also run
out of streams, as they do under a driver without software queues.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_spec import environment
from vllm_ascend_spec.ascend import limits
from vllm_ascend_spec.ascend.runtime.emulator import audit, calls
from vllm_ascend_spec.ascend.runtime.emulator.audit import ContractError
from vllm_ascend_spec.ascend.runtime.emulator.memory import Pool, unowned_alias
from vllm_ascend_spec.ascend.runtime.emulator.storage import storage_of
from vllm_ascend_spec.ascend.runtime.emulator.streams import MAIN_STREAM, Stream, Work


@dataclass
class Task:
    """One captured launch."""

    run: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    outputs: list[Tensor] = field(default_factory=list)  # results are copied into these

    @cached_property
    def recorded(self) -> Any:
        """The task as a `calls.RecordedCall`, or None if it has to run through Python."""
        return calls.record(self.run, self.args, self.kwargs, self.outputs)

    def __call__(self) -> None:
        result = self.run(*self.args, **self.kwargs)
        if self.outputs:
            results = (result,) if isinstance(result, Tensor) else result
            for output, value in zip(self.outputs, results, strict=True):
                output.copy_(value)


class _Gate(Task):
    """A task that no NPU has. If its flag is false, a replay skips to the next gate with none."""

    recorded = None

    def is_open(self, was_open: bool) -> bool:
        return was_open and self.run(*self.args) if self.args else True


class NPUGraph:
    """Emulates `torch_npu.npu.NPUGraph`.

    Replay repeats the captured operators on the captured addresses and shapes, and runs none of the
    model's Python. Only an update changes an argument.
    """

    def __init__(self) -> None:
        self.tasks: list[Task] = []
        self.counts = _CaptureCounts()
        # By id: the pools that the graph keeps alive, and weak references to all its other memory.
        self.owners: dict[int, Any] = {}
        self.last_work: Work | None = None  # its latest replay or update
        self._freed: list[Any] = []  # those weak references whose memory has been freed
        self.groups: set[str] = set()  # the names of the process groups in which it communicates

    @property
    def streams(self) -> int:
        return 1 + limits.GRAPH_STREAMS_FOR_A_GROUP * len(self.groups)

    def address_of(self, tensor: Tensor) -> Tensor:
        """Returns what a task holds for `tensor`: an alias that does not keep its memory alive."""
        storage = storage_of(tensor)
        if audit.on_host(tensor):  # a scalar, which a launch copies
            return tensor.clone()
        if pool := storage.pool:
            self.owners[id(pool)] = pool
        elif id(storage) not in self.owners:
            self.owners[id(storage)] = weakref.ref(storage, self._freed.append)
        return unowned_alias(tensor)

    def replay(self) -> None:
        if self._freed:
            raise ContractError("A replay would use freed memory. Keep a graph's inputs in place.")
        if not MAIN_STREAM.is_ordered_after(self.last_work):
            raise ContractError("A replay would race an update. Make its stream wait first.")
        self.last_work = MAIN_STREAM.add_work()
        with audit.one_launch("graph"):
            is_open = True
            for step in self.steps:
                if isinstance(step, _Gate):
                    is_open = step.is_open(is_open)
                elif is_open:
                    step()

    @cached_property
    def steps(self) -> list[Callable[[], None]]:
        """The tasks, with consecutive C++ operators merged into one call."""
        steps: list[Callable[[], None]] = []
        for in_python, tasks in groupby(self.tasks, lambda task: task.recorded is None):
            if in_python:
                steps += tasks
            else:
                steps.append(calls.Run([task.recorded for task in tasks]))
        return steps


def _refuse(cause: str) -> None:
    raise ContractError(
        f"{cause} passes values between Python and a graph under capture. "
        "Replay would keep the captured ones: keep them in a device buffer."
    )


class _CaptureCounts(audit.StepCounts):
    """Refuses the waits and transfers that an ordinary step would only count."""

    def note_wait(self, cause: str) -> None:
        _refuse(cause)

    def note_transfer(self) -> None:
        _refuse("A copy")


class _Recorder(audit.OperatorCounter):
    """Records each launch as a task of the graph.

    As on an NPU, work on host tensors runs once, during capture, and is no part of the graph.
    """

    def __init__(self, graph: NPUGraph, pool: Pool) -> None:
        # Checking during capture is enough, since a replay has the same dtypes and shapes.
        super().__init__(graph.counts, checks_rules=environment.contracts())
        self.graph = graph
        self._pool = pool
        self.group_start = 0  # the first task of the open task group

    def allocated(self, call: audit.Call) -> None:
        call.result = audit.map_tensors(self._pool.allocate_copy, call.result)
        call.outputs = audit.tensors_in(call.result)

    def launched(self, call: audit.Call) -> None:
        run: Callable[..., Any] = call.operator
        if call.operator.namespace == "c10d":
            run = partial(_run_collective, call.operator)
            boxed = next(each for each in call.args if isinstance(each, torch.ScriptObject))
            self.graph.groups.add(torch.distributed.ProcessGroup.unbox(boxed).group_name)
        address_of = self.graph.address_of
        args = audit.map_tensors(address_of, call.args)
        kwargs = {name: audit.map_tensors(address_of, value) for name, value in call.kwargs.items()}
        outputs = [] if call.in_place else audit.map_tensors(address_of, call.outputs)
        self.graph.tasks.append(Task(run, args, kwargs, outputs))


def _run_collective(operator: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Runs a collective and waits for it, since the next task may read its result."""
    result = operator(*args, **kwargs)
    work = result[-1] if isinstance(result, tuple) else result
    torch.distributed.Work.unbox(work).wait()


_capturing: list[_Recorder] = []
_captured: weakref.WeakSet[NPUGraph] = weakref.WeakSet()


@contextmanager
def graph(npu_graph: NPUGraph, pool: Pool | None = None, stream: Any = None) -> Iterator[None]:
    """Captures the enclosed work into `npu_graph`."""
    if stream is MAIN_STREAM:
        raise ContractError("torch-npu cannot capture a graph on the default stream.")
    _capturing.append(_Recorder(npu_graph, pool or Pool()))
    try:
        with audit.observe(npu_graph.counts, _capturing[-1]):
            yield
    finally:
        _capturing.pop()
    if sum(each.streams for each in (*_captured, npu_graph)) > limits.STREAMS:
        raise RuntimeError("Stream resources are insufficient (CANN's error 207008).")
    _captured.add(npu_graph)


def is_capturing() -> bool:
    return bool(_capturing)


def add_gate(flag: Tensor | None) -> None:
    """Has a replay skip the next tasks unless `flag` is true. None ends what may be skipped."""
    captured = _capturing[-1].graph
    with audit.unobserved():
        captured.tasks.append(_Gate(bool, () if flag is None else (captured.address_of(flag),)))


def launch_interpreted(name: str, launch: Callable[[], None]) -> None:
    """Runs a kernel in Triton's interpreter as one launch, and as one task of a capturing graph."""
    for recorder in _capturing:
        recorder.graph.tasks.append(Task(launch))
    with audit.one_launch(f"triton::{name}"):
        launch()


@dataclass
class _TaskGroup:
    """The handle of some consecutive tasks whose arguments an update can replace."""

    graph: "weakref.ref[NPUGraph]"
    tasks: list[Task]


def graph_task_group_begin(stream: Stream) -> None:
    _capturing[-1].group_start = len(_capturing[-1].graph.tasks)


def graph_task_group_end(stream: Stream) -> _TaskGroup:
    recorder = _capturing[-1]
    return _TaskGroup(weakref.ref(recorder.graph), recorder.graph.tasks[recorder.group_start :])


def _addresses_and_shapes(args: Any, kwargs: dict[str, Any]) -> list[tuple[int, torch.Size]]:
    return [(t.data_ptr(), t.shape) for t in audit.tensors_in((*args, *kwargs.values()))]


def _is_same_call(task: Task, operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call has the task's operator and, if contracts are checked, its tensors."""
    if task.run is not operator:
        return False
    return not environment.contracts() or _addresses_and_shapes(
        args, kwargs
    ) == _addresses_and_shapes(task.args, task.kwargs)


class _Updater(audit.EagerDispatchMode):
    """Gives a group's tasks the arguments of the calls that are issued again, and runs nothing."""

    def __init__(self, tasks: list[Task]) -> None:
        super().__init__()
        self._tasks = iter(tasks)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        task = next(self._tasks, None)
        if task is None or not _is_same_call(task, func, args, kwargs):
            raise ContractError("An update must issue its group's operators, on the same tensors.")
        task.args, task.kwargs = args, kwargs
        vars(task).pop("recorded", None)  # clears the cached property
        return task.outputs[0] if task.outputs else tuple(task.kwargs["out"])


_updating = ExitStack()


def graph_task_update_begin(stream: Stream, handle: _TaskGroup) -> None:
    owner: Any = handle.graph()
    if not stream.is_ordered_after(owner.last_work):
        raise ContractError("An update would race a replay. Make its stream wait first.")
    owner.last_work = stream.add_work()
    vars(owner).pop("steps", None)  # clears the cached property
    audit.note_update()
    _updating.enter_context(_Updater(handle.tasks))


def graph_task_update_end(stream: Stream) -> None:
    _updating.close()
