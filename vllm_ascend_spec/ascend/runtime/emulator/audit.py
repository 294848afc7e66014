"""The audit: counts the launches and host waits that a step would cost on an NPU.

It also refuses calls of torch's own operators that an NPU handles badly (see plain_operators.py).

On the CPU back end every tensor is a CPU tensor, so the audit tracks whether each would live on the
host or on the device. As in vLLM's runner, the string "cpu" or no device means the host, and a
`torch.device` means the device. Memory that is shared with NumPy is on the host, and an operator's
results live where its inputs do.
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
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from vllm_ascend_spec.ascend.runtime.emulator import plain_operators
from vllm_ascend_spec.ascend.runtime.emulator.storage import storage_of

# Methods that read a tensor's values into Python, which makes the host wait for the device.
_READS_VALUES = frozenset(
    getattr(Tensor, name)
    for name in ("item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__")
)
# OperatorCounter that accept host tensors beside device tensors, as indices do, and copy them over.
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
# OperatorCounter that return a Python value, which also makes the host wait.
_RETURNS_VALUES = ("_local_scalar_dense", "item", "is_nonzero", "equal")


class ContractError(RuntimeError):
    """A call that an NPU would refuse, get wrong, or stall on."""


class Place(StrEnum):
    """The platform's device type, which vLLM sometimes passes as a string.

    It equals "cpu", but its class lets the audit tell it from the plain "cpu" that means the host.
    """

    DEVICE = "cpu"


@dataclass
class StepCounts:
    """What one step would cost on an NPU."""

    launches: Counter[str] = field(default_factory=Counter)  # by operator
    waits: Counter[str] = field(default_factory=Counter)  # of the host for the device, by cause
    updates: int = 0  # attention calls of a graph that were issued again with new KV lengths

    def note_wait(self, cause: str) -> None:
        self.waits[cause] += 1

    def note_transfer(self) -> None:
        """Is called for each copy between the host and the device. A graph capture refuses them."""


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
    """Counts the enclosed work as a single launch, and hides its operators."""
    if (counts := _counts.get()) is not None:
        counts.launches[name] += 1
    with unobserved():
        yield


def tensors_in(value: Any) -> list[Tensor]:
    """Returns the tensors among an operator's arguments or results.

    torch's pytree would do the same, but it doubles the time of a capture.
    """
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Returns nested lists and tuples with `change` applied to each of their tensors."""
    if isinstance(value, tuple | list):
        items = [map_tensors(change, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return change(value) if isinstance(value, Tensor) else value


class Call:
    """Runs an operator, and holds its arguments and its result."""

    def __init__(self, operator: OpOverload, args: Any, kwargs: dict[str, Any]) -> None:
        self.operator = operator
        self.args = args
        self.kwargs = kwargs
        self.name: str = operator.overloadpacket.__name__
        self.result: Any = operator(*args, **kwargs)
        if self.name == "_reduce_scatter_base_":
            # gloo copies the result in each `wait`, and the audit would count that copy. So the
            # wait happens here, and the caller gets a work object that is already finished.
            Work.unbox(self.result[1]).wait()
            self.result = self.result[0], FakeWork().boxed()
        self.inputs = tensors_in((*args, *kwargs.values()))
        self.outputs = tensors_in(self.result)
        # One of our own operators may overwrite an argument and also return a new tensor.
        is_new = operator.namespace.startswith("ascend_spec") and self.outputs
        # The schemas of collectives, and of torch_npu's `out` forms, do not say what they write.
        self.in_place = not is_new and (
            operator._schema.is_mutable or operator.namespace == "c10d" or "out" in kwargs
        )

    @property
    def does_work(self) -> bool:
        """Whether the call would launch a kernel. A view or a bare allocation would not."""
        if self.in_place or not self.outputs:
            return True
        if "empty" in self.name:
            return False
        if not self.inputs:
            return True
        return self.inputs[0].untyped_storage() is not self.outputs[0].untyped_storage()

    def check_rules(self) -> None:
        """Raises ContractError for a launch that an NPU handles badly."""
        if self.operator.namespace != "aten" or not self.outputs:
            return
        # An operator computes in its result's dtype, unless it returns booleans or indices.
        if self.inputs and (self.outputs[0].dtype == torch.bool or "arg" in self.name):
            first_operand = 1 if self.name == "where" else 0  # after `where`'s condition
            dtype = self.inputs[first_operand].dtype
        else:
            dtype = self.outputs[0].dtype
        if why := plain_operators.objection(self.name, dtype, self.args, self.kwargs):
            raise ContractError(f"A step must not call {self.name}: {why}.")


def on_host(tensor: Tensor) -> bool:
    """Whether the tensor would be in host memory if the device were an NPU."""
    storage = storage_of(tensor)
    # Only storages that the audit has seen are marked. Of the rest, NumPy's are not resizable.
    return not storage.resizable() if storage.on_host is None else storage.on_host


def _mark_side(tensors: list[Tensor], on_host: bool) -> None:
    for tensor in tensors:
        storage_of(tensor).on_host = on_host


class _Transfers(TorchFunctionMode):
    """Notes reads of values, and copies between the host and the device.

    Unlike a dispatch mode it sees the Python arguments, where "cpu" and a `torch.device` differ.
    It tells `operators` which side each call asked for.
    """

    def __init__(self, operators: "OperatorCounter") -> None:
        super().__init__()
        self._operators = operators

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _READS_VALUES:
            if not on_host(args[0]):
                note_wait(func.__name__)
            with unobserved():
                return func(*args, **kwargs)
        destination = "cpu" if func is Tensor.cpu else kwargs.get("device")
        if func is Tensor.to and len(args) > 1 and isinstance(args[1], str | torch.device):
            destination = args[1]
        wants_host = not isinstance(destination, torch.device | Place)
        moves = func in (Tensor.to, Tensor.cpu) and destination and on_host(args[0]) != wants_host
        if moves or (func is torch.tensor and not wants_host):
            if not kwargs.get("non_blocking"):
                note_wait("blocking copy")
            self._operators.counts.note_transfer()
            with one_launch("copy"):
                result = func(*args, **kwargs).clone()
            _mark_side([result], wants_host)
            return result
        self._operators.new_tensors_on_host = wants_host
        return func(*args, **kwargs)


class MarkHostTensors(TorchFunctionMode):
    """Marks tensors that are created with `device="cpu"` as host tensors, outside an audit.

    Without it, a tensor that torch allocates outside an audit counts as a device tensor.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if kwargs and type(kwargs.get("device")) is str and not tensors_in(args):
            _mark_side(tensors_in(result), on_host=True)
        return result


class EagerDispatchMode(TorchDispatchMode):
    """A dispatch mode without torch's guard against compilation."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and the guard slows every operator


class OperatorCounter(EagerDispatchMode):
    """Runs each operator, tracks where its results live, and counts its launches and waits."""

    def __init__(self, counts: StepCounts, checks_rules: bool = True) -> None:
        super().__init__()
        self.counts = counts
        self._checks_rules = checks_rules
        self.new_tensors_on_host = True  # for operators with no tensor input; `_Transfers` sets it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            call = Call(func, args, kwargs or {})
            self._note(call)
            return call.result

    def allocated(self, call: Call) -> None:
        """A hook for each call whose result is new memory on the device."""

    def launched(self, call: Call) -> None:
        """A hook for each call that launches a kernel on the device."""

    def _note(self, call: Call) -> None:
        if call.name == "lift_fresh":  # a Python value that has just become a tensor
            return _mark_side(call.inputs, on_host=True)
        inputs_on_host = list(map(on_host, call.inputs))
        does_work = call.does_work
        host_only = all(inputs_on_host) if inputs_on_host else self.new_tensors_on_host
        if not call.in_place and (does_work or "empty" in call.name):
            _mark_side(call.outputs, host_only)
            if not host_only:
                self.allocated(call)
        if host_only or not does_work:
            return
        if self._checks_rules:
            call.check_rules()
        self.counts.launches[f"{call.operator.namespace}::{call.operator.__name__}"] += 1
        if call.name in _RETURNS_VALUES:
            note_wait(call.name)
        # A host tensor with no dimensions is a scalar, which any operator takes.
        sides = zip(inputs_on_host, call.inputs, strict=True)
        if any(is_on_host and tensor.dim() for is_on_host, tensor in sides):
            if call.name != "copy_" and call.name not in _INDEXING:
                raise ContractError(
                    f"{call.name} mixes host and device tensors. Copy them to one side first."
                )
            self.counts.note_transfer()
            if call.name != "copy_" or not (any(call.args[2:]) or call.kwargs.get("non_blocking")):
                note_wait("blocking copy")
        self.launched(call)


@contextmanager
def observe(counts: StepCounts, operators: OperatorCounter | None = None) -> Iterator[None]:
    """Adds the enclosed work to `counts`, and raises ContractError where it breaks a rule."""
    token = _counts.set(counts)
    operators = operators or OperatorCounter(counts)
    try:
        with _Transfers(operators), operators:
            yield
    finally:
        _counts.reset(token)
