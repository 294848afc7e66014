"""How a family's file declares a stand-in, and its trial."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from vllm_ascend_spec import upstream
from vllm_ascend_spec.ascend.ops.choice import Kernels
from vllm_ascend_spec.ascend.ops.fallbacks.sample_state import SampleState

RUNNER = "vllm.v1.worker.gpu."
# A kernel, or the function that launches it, under RUNNER -> what replaces it.
FALLBACKS: dict[str, "Fallback"] = {}
# Stand-ins that only work together -> run(seed, device, kernels), as a trial of them all.
JOINT_SAMPLES: dict[str, Callable[[int, torch.device, Kernels], Any]] = {}


@dataclass
class Fallback:
    name: str
    function: Callable[..., Any]
    # Upstream's kernel lowers for Ascend. With Triton-Ascend it stays: one launch, not a dozen.
    fused_on_ascend: bool
    # Or the function launches a Triton kernel of ours, when it is given `in_triton=True`.
    has_triton_body: bool
    has_cpu_body: bool  # likewise one in csrc/, when it is given `in_cpp=True`
    # run(world, kernel) returns what this and upstream's kernel must agree on.
    run_on_sample: Callable[[SampleState, Any], Any] | None = None

    @property
    def place(self) -> tuple[ModuleType, str]:
        module, attribute = (RUNNER + self.name).rsplit(".", 1)
        return import_module(module), attribute

    def under(self, kernels: Kernels) -> "Fallback | None":
        """What takes upstream's place with these kernels, if anything does."""
        if kernels is Kernels.REFERENCE or (kernels is Kernels.TRITON and self.fused_on_ascend):
            return None
        if kernels is Kernels.TRITON and self.has_triton_body:
            return replace(self, function=partial(self.function, in_triton=True))
        if kernels is Kernels.CPP and self.has_cpu_body:
            return replace(self, function=partial(self.function, in_cpp=True))
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        """In place of a bare kernel, the function takes the grid first."""
        return lambda *args, **kwargs: self.function(grid, *args, **kwargs)

    def tried_by(self, run: Callable[[SampleState, Any], Any]) -> None:
        self.run_on_sample = run

    def tried_on(self, make: Callable[[SampleState], tuple[Any, ...]]) -> None:
        """`make` gives the arguments. They and the result must agree afterwards."""
        self.run_on_sample = lambda world, kernel: (kernel(*(args := make(world))), args)


def fallback_for(
    name: str,
    fused_on_ascend: bool = False,
    has_triton_body: bool = False,
    has_cpu_body: bool = False,
) -> Callable[[Any], Fallback]:
    return lambda function: FALLBACKS.setdefault(
        name, Fallback(name, function, fused_on_ascend, has_triton_body, has_cpu_body)
    )


def joint_sample(name: str) -> Callable[[Any], Any]:
    return lambda run: JOINT_SAMPLES.setdefault(name, run)


def in_place(stand_ins: Iterable[Fallback], kernels: Kernels) -> AbstractContextManager[None]:
    chosen = (each.under(kernels) for each in stand_ins)
    return upstream.standing_in({each.place: each for each in chosen if each})
