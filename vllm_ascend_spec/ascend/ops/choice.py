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


def current() -> Kernels:
    """Returns the kernels in use. The answer is final once verify/probe.py has probed Triton."""
    return Kernels.TORCH if _triton_problem else wanted()


def describe() -> str:
    reason = f" in place of the fused kernels, because {_triton_problem}" if _triton_problem else ""
    return current().value + reason


def verifies_with_ours() -> bool:
    """Returns False where vLLM's rejection sampler runs: in reference mode, and as a guest."""
    return runtime.is_active() and wanted() is not Kernels.REFERENCE
