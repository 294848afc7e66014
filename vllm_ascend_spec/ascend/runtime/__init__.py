"""The runtime under the Ascend code path: an NPU's, or the host's imitation of it."""

from functools import cache
from typing import TYPE_CHECKING

from vllm_ascend_spec import detection

if TYPE_CHECKING:
    from vllm_ascend_spec.ascend.runtime.base import Device


def is_active() -> bool:
    """Whether the device layer runs here, and not another platform."""
    return detection.device_name() is not None


@cache
def current() -> "Device":
    if detection.device_name() == "npu":
        from vllm_ascend_spec.ascend.runtime.npu import NpuDevice

        return NpuDevice()
    from vllm_ascend_spec.ascend.runtime.emulator.device import CpuDevice

    return CpuDevice()
