"""The CPU back end's version of the module `torch_npu.npu`.

All work here is synchronous, but graphs and streams enforce the rules of an NPU.
"""

from contextlib import nullcontext
from typing import Any

import psutil

from vllm_ascend_spec.ascend.runtime.emulator.graph import (
    NPUGraph,
    graph,
    graph_task_group_begin,
    graph_task_group_end,
    graph_task_update_begin,
    graph_task_update_end,
)
from vllm_ascend_spec.ascend.runtime.emulator.memory import Pool
from vllm_ascend_spec.ascend.runtime.emulator.streams import (
    MAIN_STREAM,
    Event,
    Stream,
    nothing,
    wait,
)

# Callers reach all of these through `Device.runtime`, so no import statement names them.
__all__ = [
    "Event",
    "NPUGraph",
    "Stream",
    "current_device",
    "current_stream",
    "empty_cache",
    "graph",
    "graph_pool_handle",
    "graph_task_group_begin",
    "graph_task_group_end",
    "graph_task_update_begin",
    "graph_task_update_end",
    "mem_get_info",
    "memory_reserved",
    "memory_stats",
    "reset_peak_memory_stats",
    "set_stream",
    "stream",
]

stream = nullcontext
graph_pool_handle = Pool
set_stream = empty_cache = reset_peak_memory_stats = nothing


def current_device() -> int:
    return 0


def current_stream(device: Any = None) -> Stream:
    return MAIN_STREAM


_first_reading: dict[str, int] = {}


def memory_reserved(device: Any = None) -> int:
    """Returns the growth of resident memory since the first call, which the worker makes.

    What the process held before then, such as the interpreter, would not be on an NPU.
    """
    resident = psutil.Process().memory_info().rss
    return max(resident - _first_reading.setdefault("resident", resident), 0)


def mem_get_info(device: Any = None) -> tuple[int, int]:
    total = psutil.virtual_memory().total
    return total - memory_reserved(), total


def memory_stats(device: Any = None) -> dict[str, int]:
    return {}


# Replacements for the names under `torch` that work only where torch has an accelerator.
ACCELERATOR_NAMES: dict[str, Any] = {
    "Event": Event,
    "Stream": Stream,
    "Tensor.record_stream": nothing,
    "accelerator.current_stream": current_stream,
    "accelerator.set_stream": nothing,
    "accelerator.synchronize": wait,
    "accelerator.empty_host_cache": nothing,
}
