"""Checks the installed versions and the platform. It must work even if torch cannot be imported."""

from collections.abc import Iterator

from vllm_ascend_spec.ascend.runtime import driver
from vllm_ascend_spec.tools import mode
from vllm_ascend_spec.tools.check import Finding, NotTried, attempt, require, stacks
from vllm_ascend_spec.tools.check.report import is_on_ascend
from vllm_ascend_spec.upstream import VLLM_VERSIONS, vllm_version_problem

TORCH_RELEASES = ("2.13", "2.14")
OLDEST_CANN = (9, 1)
_VLLM_RELEASES = " or ".join(VLLM_VERSIONS)


def _check_torch_release(found: str | None) -> str:
    """Checks the version of torch or of torch-npu, which share release numbers."""
    require(found, "not installed")
    need = " or ".join(TORCH_RELEASES)
    require(stacks.release(found) in TORCH_RELEASES, f"found {found}, need {need}")
    return str(found)


def _check_vllm(found: str | None) -> str:
    require(not vllm_version_problem(), f"found {found}, need {_VLLM_RELEASES}")
    return str(found)


def _check_torch_build() -> str:
    import torch

    require(torch.version.cuda is None, f"built for CUDA {torch.version.cuda}")
    return "built for the CPU"


def _check_cann() -> str:
    from vllm_ascend_spec.ascend.runtime.npu import NpuDevice

    found = NpuDevice().cann_version()
    require(stacks.numbers(found) >= OLDEST_CANN, f"found {found or 'none'}")
    return found


def findings() -> Iterator[Finding]:
    """Yields the checks that must pass before any other can be tried."""
    found = stacks.installed()
    yield Finding("stack", True, stacks.describe(found))
    yield attempt("vLLM", f"Install vLLM {_VLLM_RELEASES}.", lambda: _check_vllm(found.get("vllm")))
    remedy = f"Install torch {' or '.join(TORCH_RELEASES)}."
    yield attempt("torch", remedy, lambda: _check_torch_release(found.get("torch")))
    on_ascend = is_on_ascend()
    if on_ascend:
        remedy = "Install the torch-npu of your torch's release."
        yield attempt("torch-npu", remedy, lambda: _check_torch_release(found.get("torch-npu")))
        remedy = "torch-npu refuses a CUDA build of torch: see docs/install.md."
        yield attempt("torch build", remedy, _check_torch_build)
    remedy = (
        f"Source CANN's set_env.sh. If you set VLLM_PLUGINS, list {mode.PLUGIN} in it; to choose "
        "a device, set ASCEND_SPEC_DEVICE."
    )
    platform = attempt("platform", remedy, mode.describe)
    yield platform
    if on_ascend and platform.passed:
        oldest = ".".join(map(str, OLDEST_CANN))
        yield attempt(
            "CANN", f"Install CANN {oldest} or later, and source its set_env.sh.", _check_cann
        )


def pairings(earlier: list[Finding]) -> Iterator[Finding]:
    """Yields a failure for each pair of conflicting versions. CANN's comes from `earlier`."""
    cann = {each.name: each.detail for each in earlier if each.name == "CANN" and each.passed}
    for pairing, why, remedy in stacks.conflicts(stacks.installed() | cann):
        yield Finding(f"pairing of {pairing}", False, f"cannot work: {why}", remedy)


def driver_finding() -> Finding:
    def check() -> str:
        if (version := driver.installed_version()) is None:
            raise NotTried(f"{driver.VERSION_FILE} names no version. Mount it into the container")
        return driver.warning_for_graphs() or version

    return attempt("driver", f"{driver.UPGRADE}.", check)


def stack(earlier: list[Finding]) -> dict[str, str | None]:
    """Returns the installed versions, with what the `earlier` findings have shown."""
    shown = {each.name: each.detail for each in earlier if each.passed}
    found = {"platform": shown.get("platform"), "driver": driver.installed_version()}
    return found | {"CANN": shown.get("CANN")} | stacks.installed()
