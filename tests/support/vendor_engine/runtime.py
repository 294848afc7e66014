"""What vllm-ascend calls of `torch.npu` and `torch.accelerator`, as an Atlas A2 would answer."""

import itertools
from contextlib import nullcontext
from types import SimpleNamespace

import torch

from tests.support.vendor_engine import graphs
from vllm_ascend_spec.ascend.runtime.emulator import graph as emulated
from vllm_ascend_spec.ascend.runtime.emulator import memory, streams
from vllm_ascend_spec.ascend.runtime.emulator.streams import MAIN_STREAM, nothing

NAME, SOC_VERSION, DEVICES = "Ascend910B3", 223, 16
CORES = 1  # Kernels size their grids by it, and the interpreter runs one program at a time.
FREE_BYTES, TOTAL_BYTES = 62 << 30, 64 << 30
# vllm-ascend's profile fails unless free memory has fallen, so each reading finds a little less.
_free_bytes = itertools.count(FREE_BYTES, -1024)


def synchronize(device=None):
    graphs.refuse_if_paused("A wait of the host")
    streams.wait()


class Event(streams.Event):
    def synchronize(self):
        synchronize()


def _constant(value):
    return lambda *args, **kwargs: value


_MEMORY = {
    "memory_stats": lambda device=None: {},
    "memory_allocated": _constant(0),
    "memory_reserved": _constant(0),
    "max_memory_allocated": _constant(0),
    "empty_cache": nothing,
    "reset_peak_memory_stats": nothing,
}
_STREAMS = {
    "current_stream": _constant(MAIN_STREAM),
    "set_stream": nothing,
    "synchronize": synchronize,
}
NPU = {
    **_MEMORY,
    **_STREAMS,
    "mem_get_info": lambda device=None: (next(_free_bytes), TOTAL_BYTES),
    "Event": Event,
    "Stream": streams.Stream,
    "stream": nullcontext,
    "default_stream": _constant(MAIN_STREAM),
    "ExternalEvent": graphs.ExternalEvent,
    "NPUGraph": graphs.NPUGraph,
    "graph": graphs.graph,
    "graph_pool_handle": memory.Pool,
    "is_current_stream_capturing": graphs.is_capturing,
    "graph_task_group_begin": emulated.graph_task_group_begin,
    "graph_task_group_end": emulated.graph_task_group_end,
    "graph_task_update_begin": graphs.graph_task_update_begin,
    "graph_task_update_end": graphs.graph_task_update_end,
    "is_available": _constant(True),
    "is_initialized": _constant(False),
    "device_count": _constant(DEVICES),
    "device": nullcontext,
    "set_device": nothing,
    "current_device": _constant(torch.device("cpu")),  # To torch, a number would mean a GPU.
    "get_soc_version": _constant(SOC_VERSION),
    "get_device_name": _constant(NAME),
    "get_device_properties": _constant(
        SimpleNamespace(name=NAME, cube_core_num=CORES, vector_core_num=CORES)
    ),
    "set_compile_mode": nothing,
    "config": SimpleNamespace(allow_internal_format=False),
}
_ACCELERATOR = {
    **_MEMORY,
    **_STREAMS,
    "get_memory_info": NPU["mem_get_info"],
    "current_device_index": _constant(0),
    "set_device_index": nothing,
    "empty_host_cache": nothing,
}
# By dotted name under `torch`.
TORCH = {
    "Event": Event,
    "Stream": streams.Stream,
    "Tensor.record_stream": nothing,
    "Tensor.npu": lambda tensor, non_blocking=False: tensor.to(
        torch.device("cpu"), non_blocking=non_blocking, copy=True
    ),
    "Tensor.pin_memory": lambda tensor: tensor.clone(),
    "distributed.is_hccl_available": _constant(False),
    **{f"accelerator.{name}": value for name, value in _ACCELERATOR.items()},
    # A platform passes what it lacks on to the module of its device's type.
    **{f"cpu.{n}": NPU[n] for n in ("graph_pool_handle", "current_stream", "Stream", "Event")},
}
