"""The runtime under the Ascend code path: an NPU's, or the CPU back end's emulation of it."""

from functools import cache
from typing import TYPE_CHECKING

from vllm_ascend_spec import detection

if TYPE_CHECKING:
    from vllm_ascend_spec.ascend.runtime.base import Device


def is_active() -> bool:
    """Tells whether this package is vLLM's platform, rather than the guest of another."""
    return detection.device_name() is not None


@cache
def current() -> "Device":
    """Returns this process's device, and imports only that device's runtime."""
    if detection.device_name() == "npu":
        from vllm_ascend_spec.ascend.runtime.npu import NpuDevice

        return NpuDevice()
    from vllm_ascend_spec.ascend.runtime.emulator.device import CpuDevice

    return CpuDevice()
