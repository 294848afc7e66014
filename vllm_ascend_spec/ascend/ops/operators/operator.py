"""The `Operator` class, a kernel that torch_npu implements, with the vendor's contracts."""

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
from vllm_ascend_spec.ascend.ops.choice import Kernels
from vllm_ascend_spec.ascend.ops.kernel import Body, Kernel
from vllm_ascend_spec.ascend.runtime.emulator.audit import ContractError

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
Arguments = dict[str, Any]  # one call's arguments, by name and in the formula's order

_LIBRARY = torch.library.Library("ascend_spec_host", "FRAGMENT")


@dataclass(frozen=True)
class Contract:
    """A rule that the vendor's documentation sets for an operator's arguments.

    `holds` and `broken_by` both take a call's arguments as attributes. The operators' files name
    that parameter `c`.
    """

    rule: str  # in words, for the error message
    holds: Callable[[SimpleNamespace], object]  # returns a true value if the call obeys the rule
    # For tests: returns changes to the operator's first sample inputs that break this rule and no
    # earlier one.
    broken_by: Callable[[SimpleNamespace], Arguments]
    section: str = "parameters"  # where the vendor states the rule
    # Reading a tensor's values would stall an NPU, so such a rule is checked only on the CPU.
    reads_values: bool = False


@dataclass(kw_only=True)
class Operator(Kernel):
    """A fused operator, which is called like its `formula`, and takes its name from it."""

    # Named cases for the tests and the `check` command. Each takes a dtype and optional sizes, and
    # builds a call's arguments on the CPU.
    sample_inputs: Mapping[str, Callable[..., Arguments]]
    # The torch_npu operator whose page states the contracts. limits.py says where the pages are.
    page: str | None = None
    contracts: Sequence[Contract] = ()
    mutates: Sequence[str] = ()  # the parameters that are written in place
    # The parameters whose type says how to read another, so that a reference must not widen them.
    keeps_type: Sequence[str] = ()
    # For each parameter that is a weight, the function that puts it in the device's layout.
    packs: Mapping[str, Callable[[Tensor], Tensor]] = field(default_factory=dict)
    # Takes a call's arguments and results, and returns the results without the parts that an NPU
    # leaves undefined.
    defined: Callable[[SimpleNamespace, list[Tensor]], list[Tensor]] = lambda call, results: results
    # True if the operator rounds float intermediates to int8, so a right result may be off by one.
    rounds_inexact_values: bool = False

    @property
    def name(self) -> str:
        return self.formula.__name__.removeprefix("_")

    @property
    def keywords(self) -> list[str]:
        """The keyword-only parameters, which a captured graph updates by name."""
        return inspect.getfullargspec(self.formula).kwonlyargs

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.body(*args, **kwargs)

    @cached_property
    def calls_torch_npu(self) -> bool:
        return runtime.current().name != "host"

    @cached_property
    def body(self) -> Body:
        """The body for this process's device, behind its contracts. It is chosen on first use."""
        # The C++ body stands in for torch_npu's, so it too runs whatever the kernels in use are.
        body = self._guarded(self.body_for(Kernels.CPP))
        if self.calls_torch_npu:
            # Tensors on an NPU's host belong to a reference run, which uses the definition.
            return lambda *args, **kwargs: (self.formula if args[0].is_cpu else body)(
                *args, **kwargs
            )
        if body is self.on_cpu:
            return body
        # An emulated graph records torch operators. With the checks inside one, a replay has them.
        _LIBRARY.define(
            torch.library.infer_schema(self.formula, mutates_args=self.mutates, op_name=self.name)
        )
        # On a GPU, a formula is compared with vLLM's compiled kernels.
        for backend in ("CPU", "CUDA"):
            _LIBRARY.impl(self.name, body, backend)
        return getattr(torch.ops.ascend_spec_host, self.name).default

    def check(self, arguments: Arguments) -> None:
        """Raises ContractError for a call that an NPU would refuse or get wrong."""
        call = SimpleNamespace(**arguments)
        can_read_values = next(iter(arguments.values())).is_cpu
        for contract in self.contracts:
            if (can_read_values or not contract.reads_values) and not contract.holds(call):
                tensors = (a for a in arguments.values() if isinstance(a, Tensor))
                raise ContractError(
                    f"{self.name} breaks a rule of Ascend's {self.page} ({contract.section}): "
                    f"{contract.rule}. It was given "
                    f"{', '.join(f'{t.dtype}{list(t.shape)}' for t in tensors)}."
                )

    def _guarded(self, body: Body) -> Body:
        """Returns `body` behind a check of the contracts, or unchanged if none are checked."""
        if not self.contracts or not environment.contracts():
            return body
        parameters = list(inspect.signature(self.formula).parameters)

        def guarded(*args: Any, **kwargs: Any) -> Any:
            self.check(dict(zip(parameters, args, strict=False), **kwargs))
            return body(*args, **kwargs)

        return guarded


def same_dtype(*tensors: Tensor, among: tuple[torch.dtype, ...] = FLOATS) -> bool:
    """Returns whether the tensors share one dtype, and it is one of `among`."""
    return tensors[0].dtype in among and all(t.dtype == tensors[0].dtype for t in tensors)


def same_half_type(*tensors: Tensor) -> bool:
    """Returns whether the tensors are all float16 or all bfloat16.

    Tests that compare outputs exactly need float32, so the CPU back end may use that too.
    """
    return same_dtype(*tensors, among=FLOATS if tensors[0].is_cpu else HALVES)


def contiguous(*tensors: Tensor) -> bool:
    return all(tensor.is_contiguous() for tensor in tensors)


def within(tensor: Tensor, low: float, high: float) -> bool:
    """Returns whether every value lies in [low, high]."""
    return tensor.equal(tensor.clamp(low, high))


def random(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.randn(shape).to(dtype)
