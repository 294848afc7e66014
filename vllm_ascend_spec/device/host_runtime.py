"""Streams, events, memory figures and graphs for the host, where all work is synchronous."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from vllm_ascend_spec import device
from vllm_ascend_spec.device import audit
from vllm_ascend_spec.device.contracts import ContractError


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
    __init__ = wait_stream = wait_event = _nothing
    synchronize = _wait

    def record_event(self) -> Event:
        return Event()


_Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any], list[Tensor]]


class Graph:
    """Holds to an ACL graph's rules: replay repeats the captured operators on the captured
    addresses and shapes, runs none of the model's Python, and changes only the KV lengths."""

    def __init__(self) -> None:
        self.calls: list[_Call] = []  # operator, arguments, keywords, where its results live

    def replay(self) -> None:
        (update,) = device.current().kv_lens_update()
        with audit.one_launch("graph"):
            for operator, args, kwargs, outputs in self.calls:
                if kwargs and kwargs.keys() >= update.keys():
                    kwargs = kwargs | update
                result = operator(*args, **kwargs)
                if len(outputs) == 1:
                    outputs[0].copy_(result)
                elif outputs:
                    for output, value in zip(outputs, result, strict=True):
                        output.copy_(value)


class _Recorder(TorchDispatchMode):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._graph = graph

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if audit.does_work(func, audit.tensors_in(args, kwargs), audit.tensors_in(result)):
            outputs = [] if func._schema.is_mutable else audit.tensors_in(result)
            self._graph.calls.append((func, args, kwargs, outputs))
        return result


class _NoHostData(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in audit.READS_VALUES or func is torch.tensor:
            raise ContractError(
                f"{func.__name__} passes values between Python and a graph under capture. "
                "Replay would keep the captured ones: keep them in a device buffer."
            )
        return func(*args, **(kwargs or {}))


@contextmanager
def capture(graph: Graph, pool: Any = None, stream: Any = None) -> Iterator[None]:
    with _NoHostData(), _Recorder(graph):
        yield


def _resident_bytes(device: Any = None) -> int:
    return psutil.Process().memory_info().rss


def _memory_info(device: Any = None) -> tuple[int, int]:
    total = psutil.virtual_memory().total
    return total - _resident_bytes(), total


_STREAM = Stream()

TORCH_NAMES: dict[str, Any] = {
    "Event": Event,
    "Stream": Stream,
    "Tensor.record_stream": _nothing,
    "cuda.Event": Event,
    "cuda.Stream": Stream,
    "cuda.current_stream": lambda device=None: _STREAM,
    "cuda.set_stream": _nothing,
    "cuda.stream": nullcontext,
    "cuda.CUDAGraph": Graph,
    "cuda.graph": capture,
    "cuda.graph_pool_handle": _nothing,
    "accelerator.current_stream": lambda device=None: _STREAM,
    "accelerator.set_stream": _nothing,
    "accelerator.synchronize": _wait,
    "accelerator.empty_cache": _nothing,
    "accelerator.empty_host_cache": _nothing,
    "accelerator.get_memory_info": _memory_info,
    "accelerator.memory_reserved": _resident_bytes,
    "accelerator.memory_stats": lambda device=None: {},
    "accelerator.reset_peak_memory_stats": _nothing,
}
