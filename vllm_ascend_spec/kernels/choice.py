"""Which kernels this process runs."""

from enum import Enum
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from vllm_ascend_spec import device, environment


class Kernels(Enum):
    CPP = "fused C++ verification"
    TRITON = "fused Triton verification and bookkeeping"
    TORCH = "plain torch operators"
    REFERENCE = "vLLM's own Triton kernels"


def triton_ascend_is_installed() -> bool:
    spec = find_spec("triton")
    return bool(spec and spec.origin and (Path(spec.origin).parent / "backends/ascend").is_dir())


def choose(wanted: str, on_host: bool, has_triton_ascend: bool) -> Kernels:
    if wanted == "auto":
        if on_host:
            return Kernels.CPP
        return Kernels.TRITON if has_triton_ascend else Kernels.TORCH
    if wanted != "torch" and not on_host and not has_triton_ascend:
        raise ValueError(
            f"ASCEND_SPEC_KERNELS is {wanted!r}, which needs Triton-Ascend on an NPU. "
            "Install triton-ascend, or unset the variable."
        )
    return Kernels[wanted.upper()]


@cache
def current() -> Kernels:
    on_host = device.current().name == "host"
    return choose(environment.kernels(), on_host, triton_ascend_is_installed())


def describe() -> str:
    if current() is Kernels.TORCH and environment.kernels() == "auto":
        return f"{current().value} (install triton-ascend for the fused kernels)"
    return current().value


def verifies_with_ours() -> bool:
    """False where vLLM's own rejection sampler runs: in reference mode and on other platforms."""
    return device.is_active() and current() is not Kernels.REFERENCE
