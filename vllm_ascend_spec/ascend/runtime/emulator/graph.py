"""An ACL graph for the host. It keeps the chip's rules."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_spec import environment
from vllm_ascend_spec.ascend.runtime.emulator import audit
from vllm_ascend_spec.ascend.runtime.emulator import calls as host_calls
from vllm_ascend_spec.ascend.runtime.emulator.audit import ContractError
from vllm_ascend_spec.ascend.runtime.emulator.memory import Pool, same_memory
from vllm_ascend_spec.ascend.runtime.emulator.streams import MAIN_STREAM, Stream, Work


@dataclass
class Task:
    run: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    outputs: list[Tensor] = field(default_factory=list)  # where its results live

    @cached_property
    def recorded(self) -> Any:
        return host_calls.record(self.run, self.args, self.kwargs, self.outputs)

    def __call__(self) -> None:
        result = self.run(*self.args, **self.kwargs)
        if self.outputs:
            results = (result,) if isinstance(result, Tensor) else result
            for output, value in zip(self.outputs, results, strict=True):
                output.copy_(value)


class NPUGraph:
    """Replay repeats the captured operators on the captured addresses and shapes, and runs none of
    the model's Python. Only an update changes an argument."""

    def __init__(self) -> None:
        self.tasks: list[Task] = []
        self.counts = _CaptureCounts()
        self.owners: dict[int, Any] = {}  # pools, and weak references to all other memory
        self.last_work: Work | None = None  # its latest replay or update
        self._freed: list[Any] = []

    def address_of(self, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if audit.on_host(tensor):  # a scalar, which a launch copies
            return tensor.clone()
        if pool := getattr(storage, "pool", None):
            self.owners[id(pool)] = pool
        elif id(storage) not in self.owners:
            self.owners[id(storage)] = weakref.ref(storage, self._freed.append)
        return same_memory(tensor)

    def replay(self) -> None:
        if self._freed:
            raise ContractError("A replay would use freed memory. Keep a graph's inputs in place.")
        if not MAIN_STREAM.is_behind(self.last_work):
            raise ContractError("A replay would race an update. Make its stream wait first.")
        self.last_work = MAIN_STREAM.add_work()
        with audit.one_launch("graph"):
            for step in self.steps:
                step()

    @cached_property
    def steps(self) -> list[Callable[[], None]]:
        """The tasks, with each run of those that C++ has as one call."""
        steps: list[Callable[[], None]] = []
        for in_python, tasks in groupby(self.tasks, lambda task: task.recorded is None):
            if in_python:
                steps += tasks
            else:
                steps.append(host_calls.Run([task.recorded for task in tasks]))
        return steps


def _refuse(cause: str) -> None:
    raise ContractError(
        f"{cause} passes values between Python and a graph under capture. "
        "Replay would keep the captured ones: keep them in a device buffer."
    )


class _CaptureCounts(audit.StepCounts):
    def note_wait(self, cause: str) -> None:
        _refuse(cause)

    def note_transfer(self) -> None:
        _refuse("A copy")


class _Recorder(audit.Operators):
    """As on the chip, work on the host's tensors is done once and is no part of the graph."""

    def __init__(self, graph: NPUGraph, pool: Pool) -> None:
        # Judging once is enough, since a replay has the same types and shapes.
        super().__init__(graph.counts, judges=environment.contracts())
        self.graph, self._pool, self.group_start = graph, pool, 0

    def allocated(self, call: audit.Call) -> None:
        call.result = audit.map_tensors(self._pool.holding, call.result)
        call.outputs = audit.tensors_in(call.result)

    def launched(self, call: audit.Call) -> None:
        run = call.operator
        if run.namespace == "c10d":
            run = lambda *args, run=run, **kwargs: _finish(run(*args, **kwargs))  # noqa: E731
        values = call.args, list(call.kwargs.values()), [] if call.in_place else call.outputs
        args, named, outputs = audit.map_tensors(self.graph.address_of, values)
        self.graph.tasks.append(
            Task(run, args, dict(zip(call.kwargs, named, strict=True)), outputs)
        )


def _finish(collective: Any) -> None:
    work = collective[-1] if isinstance(collective, tuple) else collective
    torch.distributed.Work.unbox(work).wait()


_capturing: list[_Recorder] = []


@contextmanager
def graph(npu_graph: NPUGraph, pool: Pool | None = None, stream: Any = None) -> Iterator[None]:
    _capturing.append(_Recorder(npu_graph, pool or Pool()))
    try:
        with audit.observe(npu_graph.counts, _capturing[-1]):
            yield
    finally:
        _capturing.pop()


def launch_interpreted(name: str, launch: Callable[[], None]) -> None:
    """A Triton kernel is one launch, and one task of a graph, whatever its interpreter does."""
    for recorder in _capturing:
        recorder.graph.tasks.append(Task(launch))
    with audit.one_launch(f"triton::{name}"):
        launch()


@dataclass
class _TaskGroup:
    graph: "weakref.ref[NPUGraph]"
    tasks: list[Task]


def graph_task_group_begin(stream: Stream) -> None:
    _capturing[-1].group_start = len(_capturing[-1].graph.tasks)


def graph_task_group_end(stream: Stream) -> _TaskGroup:
    recorder = _capturing[-1]
    return _TaskGroup(weakref.ref(recorder.graph), recorder.graph.tasks[recorder.group_start :])


def _memory(args: Any, kwargs: dict[str, Any]) -> list[Any]:
    return [(t.data_ptr(), t.shape) for t in audit.tensors_in((*args, *kwargs.values()))]


class _Updater(audit.Watcher):
    """What is issued again replaces a group's tasks, and does not run."""

    def __init__(self, tasks: list[Task]) -> None:
        super().__init__()
        self._tasks = iter(tasks)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        task = next(self._tasks, None)
        is_same = task is not None and task.run is func
        if is_same and environment.contracts():
            is_same = _memory(args, kwargs or {}) == _memory(task.args, task.kwargs)  # type: ignore[union-attr]
        if task is None or not is_same:
            raise ContractError("An update must issue its group's operators, on the same tensors.")
        task.args, task.kwargs = args, kwargs or {}
        vars(task).pop("recorded", None)
        return task.outputs[0] if task.outputs else tuple(task.kwargs["out"])


_updating = ExitStack()


def graph_task_update_begin(stream: Stream, handle: _TaskGroup) -> None:
    owner: Any = handle.graph()
    if not stream.is_behind(owner.last_work):
        raise ContractError("An update would race a replay. Make its stream wait first.")
    owner.last_work = stream.add_work()
    vars(owner).pop("steps", None)
    audit.note_update()
    _updating.enter_context(_Updater(handle.tasks))


def graph_task_update_end(stream: Stream) -> None:
    _updating.close()
