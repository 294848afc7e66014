"""The seam between the Ascend code path and the device that runs it."""

from functools import cache
from typing import TYPE_CHECKING

from vllm_ascend_spec import environment
from vllm_ascend_spec.device import detect

if TYPE_CHECKING:
    from vllm_ascend_spec.device.base import Device, Operators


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


@cache
def operators() -> "Operators":
    """The device's operators, behind their contracts when checking is on."""
    from vllm_ascend_spec.device.contracts import checked

    return checked(current().operators) if environment.contracts() else current().operators
