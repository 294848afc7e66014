"""Decides whether this package is the platform, and on which device. Imports nothing heavy."""

from contextlib import suppress
from functools import cache
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

from vllm_ascend_spec import environment

VLLM_ASCEND = "vllm-ascend"
_DRIVER = Path("/dev/davinci_manager")


def npu_is_present() -> bool:
    return _DRIVER.exists()


def rival_platforms() -> dict[str, bool]:
    """Returns the other platforms that claim this machine, and whether each is a plugin."""
    from vllm import envs
    from vllm.platforms import builtin_platform_plugins

    rivals = {}
    for name, claims in builtin_platform_plugins.items():
        with suppress(Exception):  # As in vLLM, a platform whose detection fails claims nothing.
            if claims():
                rivals[name] = False
    for plugin in entry_points(group="vllm.platform_plugins"):
        allowed = envs.VLLM_PLUGINS is None or plugin.name in envs.VLLM_PLUGINS
        if allowed and not plugin.module.startswith("vllm_ascend_spec"):
            with suppress(Exception):
                if plugin.load()():
                    rivals[plugin.name] = True
    return rivals


def choose(wanted: str, rivals: dict[str, bool], has_npu: bool, has_torch_npu: bool) -> str | None:
    """Returns "npu", "host" (the CPU back end), or None to leave the device to another platform.

    `wanted` is the value of ASCEND_SPEC_DEVICE.
    """
    if wanted == "off" or (wanted == "auto" and rivals):
        return None
    if plugins := [name for name, is_plugin in rivals.items() if is_plugin]:
        raise ValueError(
            f"ASCEND_SPEC_DEVICE is {wanted!r}, but the platform plugin {plugins[0]!r} claims this "
            "machine and vLLM allows only one. Uninstall it, or set VLLM_PLUGINS=ascend_spec."
        )
    if wanted == "host" or (wanted == "auto" and not has_npu):
        return "host"
    if not has_npu:
        raise ValueError(
            f"ASCEND_SPEC_DEVICE is 'npu', but {_DRIVER} is missing. Install the Ascend driver, "
            "or pass the NPU's devices into the container."
        )
    if not has_torch_npu:
        raise ValueError(
            "This machine has an Ascend NPU, but torch-npu is not installed. Follow "
            "docs/install.md, or set ASCEND_SPEC_DEVICE=host to run on the CPU."
        )
    return "npu"


@cache
def device_name() -> str | None:
    """Returns "npu" or "host" (the CPU back end), or None if another platform has the device."""
    has_torch_npu = find_spec("torch_npu") is not None
    return choose(environment.device(), rival_platforms(), npu_is_present(), has_torch_npu)


def platform_name() -> str:
    """Returns the name of the platform that has the device while we are a guest."""
    from vllm.platforms import current_platform

    if type(current_platform).__module__.startswith("vllm_ascend."):
        return VLLM_ASCEND
    return type(current_platform).__name__
