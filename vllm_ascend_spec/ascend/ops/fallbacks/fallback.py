"""The `Fallback` class, and the decorators that declare fallbacks and their sample inputs."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from vllm_ascend_spec import upstream
from vllm_ascend_spec.ascend.ops.choice import Kernels
from vllm_ascend_spec.ascend.ops.fallbacks.sample_state import SampleState
from vllm_ascend_spec.ascend.ops.kernel import Body, Kernel

RUNNER = "vllm.v1.worker.gpu."

# Takes the sample state and a kernel, and returns what two implementations must agree on.
SampleRun = Callable[[SampleState, Any], Any]
# The same for fallbacks that only work together. It takes a seed, a device and the kernels to use.
JointSampleRun = Callable[[int, torch.device, Kernels], Any]

FALLBACKS: dict[str, "Fallback"] = {}  # by `Fallback.name`
JOINT_SAMPLES: dict[str, JointSampleRun] = {}


@dataclass(kw_only=True)
class Fallback(Kernel):
    """Replaces one of vLLM's Triton kernels, or the function that launches it."""

    name: str  # the dotted name of what it replaces, relative to RUNNER
    # Whether vLLM's kernel compiles for Ascend. If so it stays in use with Triton-Ascend, since it
    # takes one launch where torch takes a dozen.
    fused_on_ascend: bool
    run_on_sample: SampleRun | None = None  # None if a joint sample covers it
    kernels: Kernels = Kernels.TORCH  # those whose body a call runs; `under` sets them

    @property
    def place(self) -> tuple[ModuleType, str]:
        """The vLLM module and the attribute in it that this replaces."""
        module, attribute = (RUNNER + self.name).rsplit(".", 1)
        return import_module(module), attribute

    def under(self, kernels: Kernels) -> "Fallback | None":
        """Returns the replacement to use with these kernels, or None if vLLM's own stays."""
        if kernels is Kernels.REFERENCE or (kernels is Kernels.TRITON and self.fused_on_ascend):
            return None
        return replace(self, kernels=kernels)

    @cached_property
    def body(self) -> Body:
        return self.body_for(self.kernels)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.body(*args, **kwargs)

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        """Supports Triton's `kernel[grid](...)`. The body gets the grid as its first argument."""
        return lambda *args, **kwargs: self.body(grid, *args, **kwargs)

    def triton_body(self, launch: Callable[[SimpleNamespace], None]) -> None:
        """Declares `in_triton`, as a function that takes a call's arguments as attributes.

        They have the formula's names, so that vLLM's long list of parameters stands only once.
        """
        names = inspect.getfullargspec(self.formula).args
        self.in_triton = lambda *args, **kwargs: launch(
            SimpleNamespace(**dict(zip(names, args, strict=False)), **kwargs)
        )

    def sample_inputs(self, make_arguments: Callable[[SampleState], tuple[Any, ...]]) -> None:
        """Declares sample arguments. The result and every argument are compared after the call."""

        def run(state: SampleState, kernel: Any) -> Any:
            arguments = make_arguments(state)
            return kernel(*arguments), arguments

        self.run_on_sample = run

    def sample_run(self, run: SampleRun) -> None:
        """Declares a function that calls the kernel itself, and returns what is to be compared."""
        self.run_on_sample = run


def fallback_for(
    name: str, fused_on_ascend: bool = False, title: str = ""
) -> Callable[[Body], Fallback]:
    """Declares the decorated function as the torch fallback for `RUNNER + name`."""
    return lambda formula: FALLBACKS.setdefault(
        name, Fallback(formula, name=name, fused_on_ascend=fused_on_ascend, title=title or name)
    )


def joint_sample(name: str) -> Callable[[JointSampleRun], JointSampleRun]:
    """Declares a sample run of several fallbacks that cannot be compared one at a time."""
    return lambda run: JOINT_SAMPLES.setdefault(name, run)


def installed(fallbacks: Iterable[Fallback], kernels: Kernels) -> AbstractContextManager[None]:
    """Installs these fallbacks in vLLM for the length of a `with` block."""
    chosen = (each.under(kernels) for each in fallbacks)
    return upstream.temporarily_replaced({each.place: each for each in chosen if each})
