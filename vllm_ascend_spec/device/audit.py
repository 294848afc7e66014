"""Counts what would be a launch or a wait on an NPU, and holds plain operators to its rules.

On the host every tensor is a CPU tensor, so the audit tracks where each would live. As in vLLM's
runner, the string "cpu" or no device means the host and a `torch.device` means the device.
Memory shared with NumPy is the host's, and results live where their inputs do.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from vllm_ascend_spec.device.contracts import ContractError, unobserved

READS_VALUES = frozenset(
    getattr(Tensor, name)
    for name in ("item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__")
)
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")


def _on_integers(inputs: list[Tensor]) -> bool:
    return not inputs[0].is_floating_point()


def _by_mask(inputs: list[Tensor]) -> bool:
    return any(index.dtype == torch.bool for index in inputs[1:])


_SHAPE = "its result's shape depends on the data, so the host would wait"
_CONTROL_CPU = "on integers it runs on Ascend's slow control CPU"

# Operator -> (when it is refused, why). docs/ascend.md has the sources.
REFUSED: dict[str, tuple[Callable[[list[Tensor]], bool], str]] = {
    **dict.fromkeys(
        ("nonzero", "masked_select", "_unique2", "unique_consecutive", "bincount"),
        (lambda inputs: True, _SHAPE),
    ),
    "repeat_interleave": (lambda inputs: len(inputs) > 1, _SHAPE),
    "repeat_interleave.Tensor": (lambda inputs: True, _SHAPE),
    **dict.fromkeys(_INDEXING, (_by_mask, _SHAPE)),
    **dict.fromkeys(("sort", "argsort", "cumsum"), (_on_integers, _CONTROL_CPU)),
}


@dataclass
class StepCounts:
    launches: Counter[str] = field(default_factory=Counter)
    waits: Counter[str] = field(default_factory=Counter)


_counts: ContextVar[StepCounts | None] = ContextVar("step counts", default=None)


def note_wait(cause: str) -> None:
    if (counts := _counts.get()) is not None:
        counts.waits[cause] += 1


@contextmanager
def one_launch(name: str) -> Iterator[None]:
    """The enclosed work stands for a single launch."""
    if (counts := _counts.get()) is None:
        yield
        return
    counts.launches[name] += 1
    with unobserved():
        yield


def tensors_in(*values: Any) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(*value)
        elif isinstance(value, dict):
            found += tensors_in(*value.values())
    return found


def does_work(operator: Any, inputs: list[Tensor], outputs: list[Tensor]) -> bool:
    """False for a view or a bare allocation."""
    if operator._schema.is_mutable or not outputs:
        return True
    if "empty" in operator.__name__:
        return False
    return not inputs or outputs[0].untyped_storage() is not inputs[0].untyped_storage()


def _on_host(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()
    return getattr(storage, "on_host", not storage.resizable())


def _place(tensors: list[Tensor], on_host: bool) -> None:
    for tensor in tensors:
        tensor.untyped_storage().on_host = on_host  # type: ignore[attr-defined]


class _Transfers(TorchFunctionMode):
    """Sees Python's arguments, and so which side a new tensor was asked for on."""

    def __init__(self, operators: "_Operators") -> None:
        super().__init__()
        self._operators = operators

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in READS_VALUES:
            if not _on_host(args[0]):
                note_wait(func.__name__)
            with unobserved():
                return func(*args, **kwargs)
        place = "cpu" if func is Tensor.cpu else kwargs.get("device")
        if func is Tensor.to and len(args) > 1 and isinstance(args[1], str | torch.device):
            place = args[1]
        wants_host = not isinstance(place, torch.device)
        moves = func in (Tensor.to, Tensor.cpu) and place and _on_host(args[0]) != wants_host
        if moves or (func is torch.tensor and not wants_host):
            if not kwargs.get("non_blocking"):
                note_wait("blocking copy")
            with one_launch("copy"):
                result = func(*args, **kwargs).clone()
            _place([result], wants_host)
            return result
        self._operators.new_tensors_on_host = wants_host
        return func(*args, **kwargs)


class _Operators(TorchDispatchMode):
    def __init__(self, counts: StepCounts) -> None:
        super().__init__()
        self._counts = counts
        self.new_tensors_on_host = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self._run(func, args, kwargs or {})

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        inputs = tensors_in(args, kwargs)
        on_host = [_on_host(tensor) for tensor in inputs]
        host_only = all(on_host) if inputs else self.new_tensors_on_host
        if name == "lift_fresh":  # a Python value that has just become a tensor
            _place(inputs, on_host=True)
            return func(*args, **kwargs)
        if not host_only:
            known_as = func.__name__ if func.__name__ in REFUSED else name
            self._check(known_as, inputs, on_host, args, kwargs)
        result = func(*args, **kwargs)
        outputs = tensors_in(result)
        works = does_work(func, inputs, outputs)
        if not func._schema.is_mutable and (works or "empty" in name):
            _place(outputs, host_only)
        if works and not host_only:
            self._counts.launches[f"{func.namespace}::{func.__name__}"] += 1
            if any(output.dtype == torch.float64 for output in outputs):
                raise ContractError(f"{name} computes in float64, which Ascend lacks.")
        return result

    def _check(
        self, name: str, inputs: list[Tensor], on_host: list[bool], args: Any, kwargs: Any
    ) -> None:
        if name in REFUSED and REFUSED[name][0](inputs):
            raise ContractError(f"A step must not call {name}: {REFUSED[name][1]}.")
        if name in ("_local_scalar_dense", "item", "is_nonzero", "equal"):
            note_wait(name)
        if not any(host and tensor.dim() for host, tensor in zip(on_host, inputs, strict=True)):
            return
        if name == "copy_" or name in _INDEXING:
            if not (name == "copy_" and (any(args[2:]) or kwargs.get("non_blocking"))):
                note_wait("blocking copy")
            return
        raise ContractError(f"{name} mixes host and device tensors. Copy them to one side first.")


@contextmanager
def observe(counts: StepCounts) -> Iterator[None]:
    """Adds the enclosed work to `counts`, and raises ContractError where it breaks a rule."""
    token = _counts.set(counts)
    operators = _Operators(counts)
    try:
        with _Transfers(operators), operators:
            yield
    finally:
        _counts.reset(token)
