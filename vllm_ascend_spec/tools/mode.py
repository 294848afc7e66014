"""Says whether this package has the device or is a guest, in the words of `check` and `explain`."""

from vllm_ascend_spec import detection, environment
from vllm_ascend_spec.ascend import runtime

PLUGIN = "ascend_spec"


def name() -> str:
    """Returns "alone" on our own device, and "guest" on another platform."""
    return "alone" if runtime.is_active() else "guest"


def describe() -> str:
    """Describes the mode. Raises a ValueError if vLLM would not run this package in either."""
    from vllm import envs

    environment.check()
    if envs.VLLM_PLUGINS is not None and PLUGIN not in envs.VLLM_PLUGINS:
        raise ValueError(f"VLLM_PLUGINS leaves out {PLUGIN}")
    if runtime.is_active():
        return f"alone, on our own device: {runtime.current().description()}"
    if not detection.rival_platforms():
        raise ValueError("ASCEND_SPEC_DEVICE is off, and no other platform is here")
    return f"guest of {detection.platform_name()}, which keeps the device and its speculators"
