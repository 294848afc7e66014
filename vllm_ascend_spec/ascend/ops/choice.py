"""Chooses the kernels that this process runs."""

from enum import Enum
from functools import cache

from vllm_ascend_spec import environment
from vllm_ascend_spec.ascend import runtime


class Kernels(Enum):
    """The implementations of verification and bookkeeping. The values appear in the log."""

    CPP = "fused C++ verification"
    TRITON = "fused Triton verification and bookkeeping"
    TORCH = "plain torch operators"
    REFERENCE = "vLLM's own Triton kernels"


_triton_problem: str | None = None
_failed_kernels: set[str] = set()  # by `Kernel.title`


@cache
def wanted() -> Kernels:
    """Returns the kernels that ASCEND_SPEC_KERNELS names, or else the device's default."""
    if environment.kernels() != "auto":
        return Kernels[environment.kernels().upper()]
    if runtime.current().name != "host":
        return Kernels.TRITON
    # Triton's interpreter takes seconds for a step, so rehearsal emulates an NPU without Triton.
    return Kernels.CPP if runtime.current().optimizes_for_cpu else Kernels.TORCH


def wants_triton() -> bool:
    return wanted() in (Kernels.TRITON, Kernels.REFERENCE)


def give_up_triton(problem: str) -> None:
    """Switches to the torch fallbacks because of `problem`. Reference mode raises instead."""
    global _triton_problem
    if wanted() is Kernels.REFERENCE:
        raise ValueError(
            f"ASCEND_SPEC_KERNELS is 'reference', which needs Triton, but {problem}. "
            "Mend that, or unset the variable."
        )
    _triton_problem = problem
    _failed_kernels.clear()


def give_up_kernel(title: str) -> None:
    """Switches one kernel to its torch body. The others stay as they are."""
    _failed_kernels.add(title)


def current() -> Kernels:
    """Returns the kernels in use. The answer is final once start-up has tried them."""
    return Kernels.TORCH if _triton_problem else wanted()


def has_failed(title: str) -> bool:
    return title in _failed_kernels


def for_kernel(title: str) -> Kernels:
    """Returns the implementation that serves the kernel with this title."""
    return Kernels.TORCH if has_failed(title) else current()


def summary() -> str:
    exceptions = ", ".join(sorted(_failed_kernels))
    return current().value + (f", but plain torch operators for {exceptions}" if exceptions else "")


def describe() -> str:
    reason = f" in place of the fused kernels, because {_triton_problem}" if _triton_problem else ""
    return summary() + reason


def verifies_with_ours() -> bool:
    """Returns False where vLLM's rejection sampler runs: in reference mode, and as a guest."""
    return runtime.is_active() and wanted() is not Kernels.REFERENCE
