"""Counts what would be a launch or a wait on an NPU, and holds plain operators to its rules.

On the host every tensor is a CPU tensor, so the audit tracks where each would live. As in vLLM's
runner, a plain "cpu" or no device means the host and a `torch.device` means the device.
Memory shared with NumPy is the host's, and results live where their inputs do.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import FakeWork, Work
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from vllm_ascend_spec.ascend.runtime.emulator import plain_operators

READS_VALUES = frozenset(
    getattr(Tensor, name)
    for name in ("item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__")
)
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_RETURNS_VALUES = ("_local_scalar_dense", "item", "is_nonzero", "equal")


class ContractError(RuntimeError):
    """A call that an NPU would refuse, get wrong, or stall on."""


class Place(StrEnum):
    DEVICE = "cpu"  # the platform's type of device, which vLLM also passes as text


@dataclass
class StepCounts:
    launches: Counter[str] = field(default_factory=Counter)
    waits: Counter[str] = field(default_factory=Counter)
    updates: int = 0  # attention calls of a graph that were issued again

    def note_wait(self, cause: str) -> None:
        self.waits[cause] += 1

    def note_transfer(self) -> None:
        """Between the host and the device. Only a capture minds."""


_counts: ContextVar[StepCounts | None] = ContextVar("step counts", default=None)


def note_wait(cause: str) -> None:
    if (counts := _counts.get()) is not None:
        counts.note_wait(cause)


def note_update() -> None:
    if (counts := _counts.get()) is not None:
        counts.updates += 1


@contextmanager
def unobserved() -> Iterator[None]:
    """Hides the enclosed operators from the audit and from graph capture."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


@contextmanager
def one_launch(name: str) -> Iterator[None]:
    """The enclosed work stands for a single launch."""
    if (counts := _counts.get()) is not None:
        counts.launches[name] += 1
    with unobserved():
        yield


def tensors_in(value: Any) -> list[Tensor]:
    """Of an operator's arguments or results. torch's pytree would double the time of a capture."""
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, tuple | list):
        items = [map_tensors(change, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return change(value) if isinstance(value, Tensor) else value


class Call:
    """An operator that has just run."""

    def __init__(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self.operator, self.args, self.kwargs = operator, args, kwargs
        self.name: str = operator.overloadpacket.__name__
        self.result = operator(*args, **kwargs)
        if self.name == "_reduce_scatter_base_":  # each wait for gloo's would be a visible copy
            Work.unbox(self.result[1]).wait()
            self.result = self.result[0], FakeWork().boxed()
        self.inputs, self.outputs = tensors_in((*args, *kwargs.values())), tensors_in(self.result)
        # The schemas of collectives, and of torch_npu's `out` forms, do not say what they write.
        self.in_place = (
            operator._schema.is_mutable or operator.namespace == "c10d" or "out" in kwargs
        )

    @property
    def does_work(self) -> bool:
        """False for a view or a bare allocation."""
        if self.in_place or not self.outputs:
            return True
        storages = (tensors[0].untyped_storage() for tensors in (self.inputs, self.outputs))
        return "empty" not in self.name and (
            not self.inputs or next(storages) is not next(storages)
        )

    def judge(self) -> None:
        """Raises ContractError for a launch that an NPU handles badly."""
        if self.operator.namespace != "aten" or not self.outputs:
            return
        # The result has the type that was worked in, unless it is a test's or a place.
        from_input = self.inputs and (self.outputs[0].dtype == torch.bool or "arg" in self.name)
        dtype = (self.inputs[self.name == "where"] if from_input else self.outputs[0]).dtype
        if why := plain_operators.objection(self.name, dtype, self.args, self.kwargs):
            raise ContractError(f"A step must not call {self.name}: {why}.")


def on_host(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()
    return getattr(storage, "on_host", not storage.resizable())


def _place(tensors: list[Tensor], on_host: bool) -> None:
    for tensor in tensors:
        tensor.untyped_storage().on_host = on_host  # type: ignore[attr-defined]


class _Transfers(TorchFunctionMode):
    """Sees Python's arguments, and so which side a new tensor was asked for on."""

    def __init__(self, operators: "Operators") -> None:
        super().__init__()
        self._operators = operators

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in READS_VALUES:
            if not on_host(args[0]):
                note_wait(func.__name__)
            with unobserved():
                return func(*args, **kwargs)
        place = "cpu" if func is Tensor.cpu else kwargs.get("device")
        if func is Tensor.to and len(args) > 1 and isinstance(args[1], str | torch.device):
            place = args[1]
        wants_host = not isinstance(place, torch.device | Place)
        moves = func in (Tensor.to, Tensor.cpu) and place and on_host(args[0]) != wants_host
        if moves or (func is torch.tensor and not wants_host):
            if not kwargs.get("non_blocking"):
                note_wait("blocking copy")
            self._operators.counts.note_transfer()
            with one_launch("copy"):
                result = func(*args, **kwargs).clone()
            _place([result], wants_host)
            return result
        self._operators.new_tensors_on_host = wants_host
        return func(*args, **kwargs)


class NotingHostTensors(TorchFunctionMode):
    """A tensor that was made outside an audit counts as the device's, unless it is made in this."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if kwargs and type(kwargs.get("device")) is str and not tensors_in(args):
            _place(tensors_in(result), on_host=True)
        return result


class Watcher(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and guarding against it slows every operator


class Operators(Watcher):
    def __init__(self, counts: StepCounts, judges: bool = True) -> None:
        super().__init__()
        self.counts, self._judges = counts, judges
        self.new_tensors_on_host = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            call = Call(func, args, kwargs or {})
            self._note(call)
            return call.result

    def allocated(self, call: Call) -> None:
        """Its result is new memory on the device."""

    def launched(self, call: Call) -> None:
        """It is work for the device."""

    def _note(self, call: Call) -> None:
        if call.name == "lift_fresh":  # a Python value that has just become a tensor
            return _place(call.inputs, on_host=True)
        are_hosts, works = list(map(on_host, call.inputs)), call.does_work
        host_only = all(are_hosts) if are_hosts else self.new_tensors_on_host
        if not call.in_place and (works or "empty" in call.name):
            _place(call.outputs, host_only)
            if not host_only:
                self.allocated(call)
        if host_only or not works:
            return
        if self._judges:
            call.judge()
        self.counts.launches[f"{call.operator.namespace}::{call.operator.__name__}"] += 1
        if call.name in _RETURNS_VALUES:
            note_wait(call.name)
        if any(host and tensor.dim() for host, tensor in zip(are_hosts, call.inputs, strict=True)):
            if call.name != "copy_" and call.name not in _INDEXING:
                raise ContractError(
                    f"{call.name} mixes host and device tensors. Copy them to one side first."
                )
            self.counts.note_transfer()
            if call.name != "copy_" or not (any(call.args[2:]) or call.kwargs.get("non_blocking")):
                note_wait("blocking copy")
        self.launched(call)


@contextmanager
def observe(counts: StepCounts, operators: Operators | None = None) -> Iterator[None]:
    """Adds the enclosed work to `counts`, and raises ContractError where it breaks a rule."""
    token = _counts.set(counts)
    operators = operators or Operators(counts)
    try:
        with _Transfers(operators), operators:
            yield
    finally:
        _counts.reset(token)
