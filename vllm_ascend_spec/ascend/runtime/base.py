"""The interface that an NPU and the CPU back end both implement."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from types import ModuleType
from typing import Any

import torch

from vllm_ascend_spec.ascend.runtime.graph import Graph
from vllm_ascend_spec.ascend.runtime.releasable import ReleasablePool

# The name under `torch` that vLLM calls -> its name in `Device.runtime`.
RUNTIME_NAMES = {
    "cuda.Event": "Event",
    "cuda.Stream": "Stream",
    "cuda.current_stream": "current_stream",
    "cuda.set_stream": "set_stream",
    "cuda.stream": "stream",
    "cuda.graph_pool_handle": "graph_pool_handle",
    "accelerator.current_device_index": "current_device",
    "accelerator.empty_cache": "empty_cache",
    "accelerator.get_memory_info": "mem_get_info",
    "accelerator.memory_reserved": "memory_reserved",
    "accelerator.memory_stats": "memory_stats",
    "accelerator.reset_peak_memory_stats": "reset_peak_memory_stats",
}


class Device(ABC):
    """Everything that differs between an NPU and the CPU back end that emulates one."""

    name: str
    torch_type: str
    dispatch_key: str
    dist_backend: str
    visible_devices_variable: str
    ray_resource: str
    runtime: ModuleType  # `torch_npu.npu`, or emulator/torch_api.py
    weak_ref: Callable[[torch.Tensor], torch.Tensor]  # aliases a tensor without keeping it alive
    runtime_variables: Sequence[str] = ()  # environment variables that Ray must pass to workers
    default_kv_cache_bytes: int | None = None  # None means all the memory that profiling leaves
    default_state_bytes = 12 * 2**30  # the budget of recurrent states without --max-num-seqs
    can_pin_memory: bool
    mooncake_protocol: str  # the transport of KV transfer, unless the user names one
    mooncake_installation: str  # a sentence on how to install Mooncake for this device
    cache_bytes = 0  # the size of the L2 cache, which the inputs of a timed operator must exceed

    @property
    def optimizes_for_cpu(self) -> bool:
        """Whether the device departs from an NPU's code path for its own speed.

        docs/ascend.md lists these short cuts.
        """
        return False

    @property
    def graph_sizes(self) -> Sequence[int]:
        """The request counts that get a graph by default."""
        # On a CPU a graph saves little of a larger batch's time, and capture really runs the model.
        if self.optimizes_for_cpu:
            return (1,)
        # The last entry means --max-num-seqs, however large.
        return (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, sys.maxsize)

    @cached_property
    def graph_class(self) -> type[Graph]:
        return type("Graph", (Graph,), {"runtime": self.runtime, "weak_ref": self.weak_ref})

    def torch_names(self) -> dict[str, Any]:
        """Returns replacements for the names under `torch` that vLLM's runner calls."""
        names = {theirs: getattr(self.runtime, ours) for theirs, ours in RUNTIME_NAMES.items()}
        return names | {"cuda.CUDAGraph": self.graph_class, "cuda.graph": Graph.capture_and_replay}

    def prepare_process(self, captures_graphs: bool, sleeps: bool) -> list[str]:
        """Sets up the environment before the workers start, and returns warnings for the user."""
        return []

    def tiled(self, weight: torch.Tensor) -> torch.Tensor:
        """Returns the weight in the chip's tiled NZ format, in which its shape stays the same."""
        return weight

    @abstractmethod
    def claim(self, index: int) -> torch.device:
        """Binds this process to the device with this index, and returns that device."""

    def bind_thread(self, index: int) -> None:  # noqa: B027
        """Makes the device with this index the calling thread's, and runs nothing on it."""

    @abstractmethod
    def start_serving(self, local_workers: int) -> None:
        """Runs in the worker's thread once the weights are loaded."""

    @abstractmethod
    def releasable_pool(self) -> ReleasablePool:
        """Returns a new pool on the claimed device, for memory that sleep gives back."""

    @abstractmethod
    def compute_units(self) -> int:
        """Returns the number of vector cores on an NPU, or of threads on a CPU."""

    def matrix_cores(self) -> int:
        """Returns the number of matrix cores. The CPU back end answers as the smallest A2 does."""
        return 20

    @abstractmethod
    def description(self) -> str:
        """Returns a name for the device to show to the user."""
