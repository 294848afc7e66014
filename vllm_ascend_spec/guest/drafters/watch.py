"""Sees which of a checkpoint's tensors a model's loader reads, and which parameters it writes.

Each of a platform's loaders renames, fuses and shards tensors in its own way, and most drafters do
not report what they have loaded. So this predicts nothing from names. It looks at the torch calls
that the loader makes, and changes none of them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

Stream = Iterable[tuple[str, Tensor]]
# These calls tell a tensor's shape or type, and read none of its values.
_INSPECTIONS = {"__get__", "__len__", "dim", "numel", "size", "element_size", "is_floating_point"}


def _address(tensor: Tensor) -> int:
    """Returns what a tensor has in common with its views, or 0 if it has no memory of its own."""
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:  # It is a subclass that wraps other tensors, as torchao's are.
        return 0


def _start_and_size(tensor: Tensor) -> tuple[int, int]:
    """Returns a tensor's offset in its memory and its size, both in bytes."""
    width = tensor.element_size()
    return int(tensor.storage_offset()) * width, tensor.numel() * width


def _tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)


class LoadWatch(TorchFunctionMode):
    """Watches the calls of this thread while it is entered.

    It keeps no module and no tensor alive, since a drafter gives some up for the target's.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.read: set[str] = set()  # the names of the tensors that the loader has used
        self.unread: set[str] = set()  # those of the others, except for biases that are all zero
        self._names = WeakIdKeyDictionary()  # a tensor that has not been read -> its name
        # An address -> where each write to that memory starts, and how long it is, in bytes.
        self._writes: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)
        self._owners = {name: ref(module) for name, module in model.named_modules()}
        self._addresses = {name: _address(each) for name, each in model.named_parameters()}
        # A parameter's name -> the share of it that was written. One is left out if the loader
        # gave it other memory, since then nothing can be said about it.
        self.shares: dict[str, float] = {}

    def passing(self, stream: Stream) -> Iterator[tuple[str, Tensor]]:
        """Yields the checkpoint's tensors, and notes each."""
        for name, tensor in stream:
            # Quantizers give an all-zero bias to layers that need none.
            if not (name.endswith(".bias") and tensor.element_size() > 1 and not tensor.any()):
                self.unread.add(name)
                self._names[tensor] = name
            yield name, tensor

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if torch.compiler.is_compiling():  # A loader may quantize with a compiled function.
            return result
        call = getattr(func, "__name__", "")
        if call in _INSPECTIONS and not isinstance(result, Tensor):
            return result
        tensors = list(_tensors_in((*args, *kwargs.values())))
        for tensor in tensors:
            if (name := self._names.pop(tensor, None)) is not None:
                self.unread.discard(name)
                self.read.add(name)
        if result is None:  # An assignment, or an operator that may write to any of its arguments.
            changed = tensors
        elif call.endswith("_") and not call.endswith("__"):
            changed = tensors[:1]
        else:
            changed = list(_tensors_in([kwargs.get("out")]))
        for written in changed:
            if address := _address(written):
                self._writes[address].append(_start_and_size(written))
        return result

    def measure(self, model: nn.Module) -> None:
        """Fills `shares`. It must run before post-processing replaces the parameters."""
        self.shares = {
            name: self._share_written(parameter)
            for name, parameter in model.named_parameters()
            if (address := _address(parameter))
            and address == self._addresses.get(name)
            and parameter.numel()
        }

    def _share_written(self, parameter: Tensor) -> float:
        """Several parameters may be views of one buffer, as those of a sparse indexer are."""
        first, size = _start_and_size(parameter)
        strides = zip(parameter.shape, parameter.stride(), strict=True)
        end = (
            first + (1 + sum((n - 1) * stride for n, stride in strides)) * parameter.element_size()
        )
        overlaps = (
            min(start + length, end) - max(start, first)
            for start, length in self._writes[_address(parameter)]
        )
        return sum(overlap for overlap in overlaps if overlap > 0) / size

    def is_still_in(self, model: nn.Module, name: str) -> bool:
        """Tells whether the model still has this parameter, and in the module that was watched."""
        path, _, leaf = name.rpartition(".")
        try:
            owner = model.get_submodule(path)
        except AttributeError:
            return False
        return owner is self._owners[path]() and getattr(owner, leaf, None) is not None
