"""What a device offers."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch

from vllm_ascend_spec.ascend.runtime.graph import Graph

# vLLM calls these under `torch`; the runtime has them under the right name.
RUNTIME_NAMES = {
    "cuda.Event": "Event",
    "cuda.Stream": "Stream",
    "cuda.current_stream": "current_stream",
    "cuda.set_stream": "set_stream",
    "cuda.stream": "stream",
    "cuda.graph_pool_handle": "graph_pool_handle",
    "accelerator.empty_cache": "empty_cache",
    "accelerator.get_memory_info": "mem_get_info",
    "accelerator.memory_reserved": "memory_reserved",
    "accelerator.memory_stats": "memory_stats",
    "accelerator.reset_peak_memory_stats": "reset_peak_memory_stats",
}


class Device(ABC):
    name: str
    torch_type: str
    dispatch_key: str
    dist_backend: str
    visible_devices_variable: str
    ray_resource: str
    runtime: Any  # `torch_npu.npu`, or what stands for it
    weak_ref: Callable[[torch.Tensor], torch.Tensor]  # the same memory, without owning it
    runtime_variables: Sequence[str] = ()  # which Ray must hand on to its workers
    default_kv_cache_bytes: int | None = None  # None: all that profiling leaves
    default_state_bytes = 12 * 2**30  # for recurrent states, unless --max-num-seqs is given
    can_pin_memory: bool

    @property
    def optimizes_for_cpu(self) -> bool:
        """Whether it leaves an NPU's path, for its own speed. docs/ascend.md lists where."""
        return False

    @property
    def graph_sizes(self) -> Sequence[int]:
        """The request counts that get a graph by default."""
        # On a CPU a larger batch hides the time that a graph saves, and capture costs real passes.
        if self.optimizes_for_cpu:
            return (1,)
        # The last stands for --max-num-seqs, however large.
        return (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, sys.maxsize)

    def torch_names(self) -> dict[str, Any]:
        """Replacements for the names under `torch` that vLLM's runner calls."""
        names = {theirs: getattr(self.runtime, ours) for theirs, ours in RUNTIME_NAMES.items()}
        graph = type("Graph", (Graph,), {"runtime": self.runtime, "weak_ref": self.weak_ref})
        return names | {"cuda.CUDAGraph": graph, "cuda.graph": Graph.capture}

    def prepare_process(self, captures_graphs: bool) -> list[str]:
        """Runs before the workers start. Returns what the user should be told."""
        return []

    @abstractmethod
    def claim(self, index: int) -> torch.device:
        """Makes one device this process's own."""

    @abstractmethod
    def start_serving(self, local_workers: int) -> None:
        """Runs in the worker's thread once the weights are loaded."""

    @abstractmethod
    def compute_units(self) -> int: ...

    @abstractmethod
    def description(self) -> str: ...
