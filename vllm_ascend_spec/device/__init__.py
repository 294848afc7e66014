"""The runtime under the Ascend code path: an NPU's, or the host's imitation of it."""

from functools import cache
from typing import TYPE_CHECKING

from vllm_ascend_spec.device import detect

if TYPE_CHECKING:
    from vllm_ascend_spec.device.base import Device


def is_active() -> bool:
    """Whether the device layer runs here, and not another platform."""
    return detect.device_name() is not None


@cache
def current() -> "Device":
    if detect.device_name() == "npu":
        from vllm_ascend_spec.device.npu import NpuDevice

        return NpuDevice()
    from vllm_ascend_spec.device.host import HostDevice

    return HostDevice()
