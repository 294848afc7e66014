"""What defines an operator, and which of its bodies runs."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_spec import environment
from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.runtime.emulator.audit import ContractError

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
Arguments = dict[str, Any]

_LIBRARY = torch.library.Library("ascend_spec_host", "FRAGMENT")


@dataclass(frozen=True)
class Contract:
    """A rule on the vendor's page. Both functions take a call's arguments as attributes."""

    rule: str
    holds: Callable[[Any], Any]
    broken_by: Callable[[Any], Arguments]  # changes to the first trial that break this rule first
    section: str = "parameters"
    reads_values: bool = False  # would stall an NPU, so only the host checks it


@dataclass
class Operator:
    formula: Callable[..., Any]  # gives the name, the signature and the meaning
    on_npu: Callable[..., Any]
    sample_inputs: Mapping[str, Callable[[torch.dtype], Arguments]]  # each makes a call, on the CPU
    page: str | None = None  # torch_npu's operator, as limits.py cites pages
    contracts: Sequence[Contract] = ()
    on_cpu: Callable[..., Any] | None = None  # a fast body, from csrc/
    mutates: Sequence[str] = ()
    packs: Mapping[str, Callable[[Tensor], Tensor]] = field(default_factory=dict)  # its weights
    # Cuts from (arguments, results) what an NPU leaves undefined.
    defined: Callable[[Any, list[Tensor]], list[Tensor]] = lambda call, results: results

    @property
    def name(self) -> str:
        return self.formula.__name__.removeprefix("_")

    @property
    def keywords(self) -> list[str]:
        """The arguments that a graph updates by name."""
        return inspect.getfullargspec(self.formula).kwonlyargs

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.body(*args, **kwargs)

    @cached_property
    def calls_torch_npu(self) -> bool:
        return runtime.current().name != "host"

    @cached_property
    def body(self) -> Callable[..., Any]:
        if not self.calls_torch_npu:
            return self.cpu_body
        return self._guarded(self.on_npu)

    @cached_property
    def cpu_body(self) -> Callable[..., Any]:
        """One torch operator with its contracts inside, so that a replayed graph checks them."""
        body = self._guarded(self.on_cpu or self.formula)
        if body is self.on_cpu:
            return body
        _LIBRARY.define(
            torch.library.infer_schema(self.formula, mutates_args=self.mutates, op_name=self.name)
        )
        for backend in ("CPU", "CUDA"):  # on a GPU, a formula meets vLLM's compiled kernels
            _LIBRARY.impl(self.name, body, backend)
        return getattr(torch.ops.ascend_spec_host, self.name).default

    def check(self, arguments: Arguments) -> None:
        """Raises ContractError for a call that an NPU would refuse or get wrong."""
        call, can_read = SimpleNamespace(**arguments), next(iter(arguments.values())).is_cpu
        for contract in self.contracts:
            if (can_read or not contract.reads_values) and not contract.holds(call):
                tensors = (a for a in arguments.values() if isinstance(a, Tensor))
                raise ContractError(
                    f"{self.name} breaks a rule of Ascend's {self.page} ({contract.section}): "
                    f"{contract.rule}. It was given "
                    f"{', '.join(f'{t.dtype}{list(t.shape)}' for t in tensors)}."
                )

    def _guarded(self, body: Callable[..., Any]) -> Callable[..., Any]:
        if not self.contracts or not environment.contracts():
            return body
        parameters = list(inspect.signature(self.formula).parameters)

        def guarded(*args: Any, **kwargs: Any) -> Any:
            self.check(dict(zip(parameters, args, strict=False), **kwargs))
            return body(*args, **kwargs)

        return guarded


def same_type(*tensors: Tensor, among: tuple[torch.dtype, ...] = FLOATS) -> bool:
    return tensors[0].dtype in among and all(t.dtype == tensors[0].dtype for t in tensors)


def contiguous(*tensors: Tensor) -> bool:
    return all(tensor.is_contiguous() for tensor in tensors)


def within(tensor: Tensor, low: float, high: float) -> bool:
    return tensor.equal(tensor.clamp(low, high))


def random(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.randn(shape).to(dtype)
