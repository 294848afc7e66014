"""Whether the installed pieces fit together. Works when torch itself does not import."""

from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from vllm_ascend_spec import VLLM_VERSION, device, environment, vllm_version_problem
from vllm_ascend_spec.device import detect
from vllm_ascend_spec.selfcheck import Finding, attempt, require

TORCH_VERSION = "2.14.0"
OLDEST_CANN = (9, 1)


def _pinned(package: str) -> str:
    try:
        found = version(package)
    except PackageNotFoundError:
        raise RuntimeError("not installed") from None
    require(found.startswith(TORCH_VERSION), f"found {found}, need {TORCH_VERSION}")
    return found


def _vllm() -> str:
    require(not vllm_version_problem(), f"found {version('vllm')}, need {VLLM_VERSION}")
    return version("vllm")


def _cpu_build_of_torch() -> str:
    import torch

    require(torch.version.cuda is None, f"built for CUDA {torch.version.cuda}")
    return "built for the CPU"


def _platform() -> str:
    environment.check()
    rivals = ", ".join(detect.rival_platforms()) or "ASCEND_SPEC_DEVICE=off"
    require(device.is_active(), f"the device layer gives way to: {rivals}")
    return device.current().description()


def _cann() -> str:
    npu: Any = device.current()
    found = npu.cann_version()
    numbers = tuple(int(part) for part in found.split(".")[:2] if part.isdecimal())
    require(numbers >= OLDEST_CANN, f"found {found or 'none'}")
    return found


def findings() -> Iterator[Finding]:
    yield attempt("vLLM", f"Install vllm=={VLLM_VERSION}.", _vllm)
    yield attempt("torch", f"Install torch=={TORCH_VERSION}.", lambda: _pinned("torch"))
    on_ascend = detect.npu_is_present() and environment.read("ASCEND_SPEC_DEVICE") != "host"
    if on_ascend:
        remedy = f"Install torch-npu=={TORCH_VERSION}."
        yield attempt("torch-npu", remedy, lambda: _pinned("torch-npu"))
        remedy = "torch-npu refuses a CUDA build of torch: see docs/install.md."
        yield attempt("torch build", remedy, _cpu_build_of_torch)
    remedy = (
        "Source CANN's set_env.sh. To run beside another platform plugin's package, set "
        "VLLM_PLUGINS=ascend_spec; to choose a device, set ASCEND_SPEC_DEVICE."
    )
    platform = attempt("platform", remedy, _platform)
    yield platform
    if on_ascend and platform.passed:
        oldest = ".".join(map(str, OLDEST_CANN))
        yield attempt("CANN", f"Install CANN {oldest} or later, and source its set_env.sh.", _cann)
