"""The host device: the seam's operators on the CPU, from csrc/."""

import ctypes
import os
from functools import cache
from importlib.util import find_spec
from typing import Any

import psutil
import torch
from torch import Tensor

from vllm_ascend_spec.device import host_runtime
from vllm_ascend_spec.device.base import Device, PagedBatch, SparseMode
from vllm_ascend_spec.operators.top_k_top_p import top_k_top_p_by_sorting


@cache
def native() -> Any:
    """The namespace of the C++ operators."""
    spec = find_spec("vllm_ascend_spec.device._host_kernels")
    if spec is None:
        raise ImportError(
            "The C++ kernels of vllm-ascend-spec, which only a CPU needs, were not built. Install "
            "g++ 11 or later, then the package again; `pip install -v` shows the compiler's errors."
        )
    define = ctypes.CDLL(spec.origin).ascend_spec_define_operators
    define.restype = ctypes.c_char_p
    if problem := define():
        raise ImportError(f"The C++ kernels of vllm-ascend-spec do not load: {problem.decode()}.")
    return torch.ops.ascend_spec


class HostOperators:
    def __init__(self) -> None:
        # Bound directly: these run hundreds of times a step.
        self.pack_weight = native().pack.default
        self.linear = native().linear.default
        self.write_kv = native().write_kv.default
        self.add_rms_norm = native().add_rms_norm.default
        self.rotary = native().rotary.default
        self.swiglu = native().swiglu.default
        self.top_k_top_p = top_k_top_p_by_sorting
        self._rms_norm = native().rms_norm.default
        self._attention = native().attention.default

    def rms_norm(self, x: Tensor, gamma: Tensor, epsilon: float) -> Tensor:
        return self._rms_norm(x.contiguous(), gamma, epsilon)

    def attention(
        self, query: Tensor, keys: Tensor, values: Tensor, batch: PagedBatch, scale: float
    ) -> Tensor:
        mask = batch.mask if batch.sparse_mode == SparseMode.MASK else None
        return self._attention(
            *(query, keys, values, batch.block_table, mask, batch.query_lens),
            *(scale, batch.look_back),
            actual_seq_lengths_kv=batch.kv_lens,
        )


def _usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0))
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


class HostDevice(Device):
    name = "host"
    torch_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    visible_devices_variable = "HOST_VISIBLE_DEVICES"
    ray_resource = "GPU"  # Ray counts only accelerators as worker slots: `ray start --num-gpus`
    # A larger batch hides the Python time that a graph saves, and capturing costs real passes.
    graph_sizes = (1,)
    default_kv_cache_bytes = 2 * 2**30
    can_pin_memory = False
    captures_collectives = False
    is_synchronous = True

    def __init__(self) -> None:
        self.operators = HostOperators()

    def claim(self, index: int) -> torch.device:
        return torch.device("cpu")

    def start_serving(self, local_workers: int) -> None:
        # vLLM cuts torch to one thread for serving, but here the cores are the device.
        if "OMP_NUM_THREADS" not in os.environ or "VLLM_OMP_NUM_THREADS_SET_BY_VLLM" in os.environ:
            torch.set_num_threads(max(1, _usable_cores() // local_workers))

    def torch_names(self) -> dict[str, Any]:
        return host_runtime.TORCH_NAMES

    def compute_units(self) -> int:
        return torch.get_num_threads()

    def description(self) -> str:
        return f"host CPU ({native().instruction_sets()[0]}, {self.compute_units()} threads)"
