"""`torch_npu.npu` for the host, where all work is synchronous. It keeps the chip's rules."""

from contextlib import nullcontext
from typing import Any

import psutil

from vllm_ascend_spec.ascend.runtime.emulator.memory import Pool
from vllm_ascend_spec.ascend.runtime.emulator.streams import (
    MAIN_STREAM,
    Event,
    Stream,
    nothing,
    wait,
)

stream = nullcontext
graph_pool_handle = Pool
set_stream = empty_cache = reset_peak_memory_stats = nothing


def current_stream(device: Any = None) -> Stream:
    return MAIN_STREAM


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
    "Tensor.record_stream": nothing,
    "accelerator.current_stream": current_stream,
    "accelerator.set_stream": nothing,
    "accelerator.synchronize": wait,
    "accelerator.empty_host_cache": nothing,
}
