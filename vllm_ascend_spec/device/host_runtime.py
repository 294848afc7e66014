"""`torch_npu.npu` for the host, where all work is synchronous. It keeps the chip's rules."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from vllm_ascend_spec import environment
from vllm_ascend_spec.device import audit
from vllm_ascend_spec.device.audit import ContractError


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _wait(*args: Any, **kwargs: Any) -> None:
    audit.note_wait("synchronize")


class Event:
    __init__ = record = wait = _nothing
    synchronize = _wait

    def query(self) -> bool:
        return True


class Stream:
    __init__ = wait_event = _nothing
    synchronize = _wait
    is_behind_the_last_replay = False

    def wait_stream(self, stream: "Stream") -> None:
        self.is_behind_the_last_replay = stream is _STREAM

    def record_event(self) -> Event:
        return Event()


_STREAM = Stream()
stream = nullcontext
set_stream = graph_pool_handle = empty_cache = reset_peak_memory_stats = _nothing


def current_stream(device: Any = None) -> Stream:
    return _STREAM


@dataclass(slots=True)
class Task:
    run: Callable[..., Any]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    outputs: list[Tensor] = field(default_factory=list)  # where its results live


class _Recorder(audit.Watcher):
    update_stream = Stream()

    def __init__(self) -> None:
        super().__init__()
        self.tasks: list[Task] = []
        self.graph_dispatch_records: list[Task] = []  # the attention calls among them
        self._judges = environment.contracts()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = audit.Call(func, args, kwargs or {})
        if not call.does_work:
            return call.result
        if self._judges:  # once is enough, since a replay has the same types and shapes
            call.judge()
        task = Task(func, args, call.kwargs, [] if call.in_place else call.outputs)
        if func.namespace == "c10d":
            task.run = lambda *args, **kwargs: _finish(func(*args, **kwargs))
        if "actual_seq_lengths_kv" in task.kwargs:
            self.graph_dispatch_records.append(task)
        self.tasks.append(task)
        return call.result


def _finish(collective: Any) -> None:
    work = collective[-1] if isinstance(collective, tuple) else collective
    torch.distributed.Work.unbox(work).wait()


class NPUGraph:
    """Replay repeats the captured operators on the captured addresses and shapes, and runs none of
    the model's Python. Only an update changes an argument."""

    def __init__(self) -> None:
        self.graph_dispatch_mode = _Recorder()
        self.auto_dispatch_capture = self._is_updated = False

    def update(self, cpu_update_input: list[dict[str, Any]]) -> None:
        recorder, (changes,) = self.graph_dispatch_mode, cpu_update_input
        if not self.auto_dispatch_capture:
            raise ContractError("Only a graph captured with auto_dispatch_capture takes an update.")
        if not recorder.update_stream.is_behind_the_last_replay:
            raise ContractError("An update would race a replay. Make its stream wait first.")
        for task in recorder.graph_dispatch_records:
            task.kwargs |= changes
        self._is_updated = True

    def replay(self) -> None:
        recorder = self.graph_dispatch_mode
        if self.auto_dispatch_capture and recorder.graph_dispatch_records and not self._is_updated:
            raise ContractError("A replay would hang: its attention calls wait for an update.")
        self._is_updated = recorder.update_stream.is_behind_the_last_replay = False
        with audit.one_launch("graph"):
            for task in recorder.tasks:
                result = task.run(*task.args, **task.kwargs)
                if len(task.outputs) == 1:
                    task.outputs[0].copy_(result)
                elif task.outputs:
                    for output, value in zip(task.outputs, result, strict=True):
                        output.copy_(value)


class _NoHostData(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in audit.READS_VALUES or func is torch.tensor:
            raise ContractError(
                f"{func.__name__} passes values between Python and a graph under capture. "
                "Replay would keep the captured ones: keep them in a device buffer."
            )
        return func(*args, **(kwargs or {}))


_capturing: list[_Recorder] = []


@contextmanager
def graph(
    npu_graph: NPUGraph, pool: Any = None, stream: Any = None, auto_dispatch_capture: bool = False
) -> Iterator[None]:
    npu_graph.auto_dispatch_capture = auto_dispatch_capture
    _capturing.append(npu_graph.graph_dispatch_mode)
    try:
        with npu_graph.graph_dispatch_mode, _NoHostData():
            yield
    finally:
        _capturing.pop()


def launch_interpreted(name: str, launch: Callable[[], None]) -> None:
    """A Triton kernel is one launch, and one task of a graph, whatever its interpreter does."""
    for recorder in _capturing:
        recorder.tasks.append(Task(launch))
    with audit.one_launch(f"triton::{name}"):
        launch()


_first_reading: dict[str, int] = {}


def memory_reserved(device: Any = None) -> int:
    """Since the first reading, which is the worker's: the interpreter is not on the device."""
    resident = psutil.Process().memory_info().rss
    return max(resident - _first_reading.setdefault("resident", resident), 0)


def mem_get_info(device: Any = None) -> tuple[int, int]:
    total = psutil.virtual_memory().total
    return total - memory_reserved(), total


def memory_stats(device: Any = None) -> dict[str, int]:
    return {}


# What torch itself provides where it has an accelerator.
ACCELERATOR_NAMES: dict[str, Any] = {
    "Event": Event,
    "Stream": Stream,
    "Tensor.record_stream": _nothing,
    "accelerator.current_stream": current_stream,
    "accelerator.set_stream": _nothing,
    "accelerator.synchronize": _wait,
    "accelerator.empty_host_cache": _nothing,
}
