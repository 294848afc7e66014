"""The Ascend NPU, through torch_npu."""

import os
import sys

import torch

from vllm_ascend_spec.ascend.runtime import driver, npu_process
from vllm_ascend_spec.ascend.runtime.base import Device
from vllm_ascend_spec.ascend.runtime.npu_memory import NpuPool

_FRACTAL_NZ = 29  # CANN's number for the format


def require_operator_package(where: torch.device) -> None:
    """Raises RuntimeError unless CANN's operator package for this chip is installed.

    Without the package torch-npu still loads, and only fails at its first operator, minutes into
    start-up.
    """
    row = torch.ones(1, 32, dtype=torch.float16).to(where)
    try:
        # Operators are queued, so a failure shows only when the copy to the host waits for one.
        torch.ops.npu.npu_rms_norm(row, row[0])[0].cpu()
    except RuntimeError as error:
        raise RuntimeError(
            "The NPU cannot run an operator. CANN's operators are a package of their own for each "
            "chip, such as Ascend-cann-910b-ops for an A2: install the one for your chip and "
            f"CANN's version, and source set_env.sh again. torch-npu said: {error}"
        ) from error


class NpuDevice(Device):
    name = "npu"
    torch_type = "npu"
    dispatch_key = "PrivateUse1"
    dist_backend = "hccl"
    visible_devices_variable = "ASCEND_RT_VISIBLE_DEVICES"
    ray_resource = "NPU"
    runtime_variables = npu_process.VARIABLES
    can_pin_memory = True
    mooncake_protocol = "ascend"
    mooncake_installation = "Install this package's extra `mooncake-npu`."
    cache_bytes = 192 * 2**20  # the largest L2 cache of an A2 or A3

    def __init__(self) -> None:
        try:
            import torch_npu
        except (ImportError, OSError, RuntimeError) as error:
            raise RuntimeError(
                f"torch-npu does not load: {error}\nIt needs CANN's set_env.sh sourced and a CPU "
                "build of torch. `vllm-ascend-spec check` says which is missing."
            ) from error
        self.runtime = torch_npu.npu
        self.weak_ref = torch_npu._C._weak_ref_tensor

    def prepare_process(self, captures_graphs: bool, sleeps: bool) -> list[str]:
        notes = list(
            npu_process.prepare(os.environ, captures_graphs, self.runtime.is_initialized(), sleeps)
        )
        warning = driver.warning_for_graphs() if captures_graphs else None
        return [*notes, warning] if warning else notes

    def tiled(self, weight: torch.Tensor) -> torch.Tensor:
        # Without this switch, torch-npu leaves the weight as it is and only warns.
        self.runtime.config.allow_internal_format = True
        return torch.ops.npu.npu_format_cast(weight, _FRACTAL_NZ)

    def claim(self, index: int) -> torch.device:
        if index >= self.runtime.device_count():
            raise ValueError(
                f"This worker needs NPU {index}, but {self.runtime.device_count()} are visible. "
                f"Lower the parallel sizes, or add devices to {self.visible_devices_variable}."
            )
        device = torch.device("npu", index)
        self.runtime.set_device(device)
        require_operator_package(device)
        return device

    def bind_thread(self, index: int) -> None:
        self.runtime.set_device(index)

    def start_serving(self, local_workers: int) -> None:
        self.runtime.empty_cache()

    def releasable_pool(self) -> NpuPool:
        return NpuPool(sys.modules["torch_npu"])

    def compute_units(self) -> int:
        return self.runtime.get_device_properties(self.runtime.current_device()).vector_core_num

    def matrix_cores(self) -> int:
        return self.runtime.get_device_properties(self.runtime.current_device()).cube_core_num

    def cann_version(self) -> str:
        return self.runtime.utils.get_cann_version()

    def description(self) -> str:
        return f"NPU ({self.runtime.get_device_name(self.runtime.current_device())})"
