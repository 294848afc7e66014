"""The `Device` of the CPU back end, and the loader of its C++ kernels in csrc/."""

import ctypes
import os
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import Any

import psutil
import torch

from vllm_ascend_spec import environment, upstream
from vllm_ascend_spec.ascend.runtime.base import Device
from vllm_ascend_spec.ascend.runtime.emulator import audit, graph, memory, torch_api
from vllm_ascend_spec.ascend.runtime.emulator.releasable import CpuPool


@cache
def native() -> Any:
    """Loads the C++ operators, and returns their namespace `torch.ops.ascend_spec`."""
    spec = find_spec("vllm_ascend_spec.ascend.runtime.emulator._cpu_kernels")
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


def cpu_operator(name: str) -> Callable[..., Any]:
    """Returns a C++ operator that loads on its first call, so that an NPU never loads it."""
    return lambda *args: getattr(native(), name).default(*args)


def _usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0))
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


class CpuDevice(Device):
    name = "host"
    torch_type = audit.Place.DEVICE
    dispatch_key = "CPU"
    dist_backend = "gloo"
    visible_devices_variable = "HOST_VISIBLE_DEVICES"
    # Ray counts only accelerators as worker slots, so it must be started with `--num-gpus`.
    ray_resource = "GPU"
    runtime = torch_api
    default_kv_cache_bytes = default_state_bytes = 2 * 2**30
    can_pin_memory = False
    mooncake_protocol = "tcp"
    mooncake_installation = "Install this package's extra `mooncake`, and Debian's libibverbs1."

    def __init__(self) -> None:
        native()
        self.weak_ref = memory.weak_ref

    @property
    def optimizes_for_cpu(self) -> bool:
        return not environment.rehearsal()

    def torch_names(self) -> dict[str, Any]:
        return super().torch_names() | torch_api.ACCELERATOR_NAMES

    def claim(self, index: int) -> torch.device:
        if environment.triton_interprets() and find_spec("triton"):
            upstream.around_interpreted_launches(graph.launch_interpreted)
        return torch.device("cpu")

    def start_serving(self, local_workers: int) -> None:
        # vLLM limits torch to one thread for serving, but here the CPU's cores run the model.
        if "OMP_NUM_THREADS" not in os.environ or "VLLM_OMP_NUM_THREADS_SET_BY_VLLM" in os.environ:
            torch.set_num_threads(max(1, _usable_cores() // local_workers))

    def releasable_pool(self) -> CpuPool:
        return CpuPool()

    def compute_units(self) -> int:
        return torch.get_num_threads()

    def description(self) -> str:
        processor = f"{native().instruction_sets()[0]}, {self.compute_units()} threads"
        return f"host CPU ({processor}){'' if self.optimizes_for_cpu else ', rehearsing an NPU'}"
