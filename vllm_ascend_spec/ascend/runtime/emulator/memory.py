"""Memory as a graph sees it on the chip: by address alone, and shared with other graphs."""

import weakref
from bisect import bisect_left, insort
from collections import deque
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_spec.ascend.runtime.emulator import audit


def _storage_at(address: int, size: int) -> Any:
    storage: Any = torch._C._construct_storage_from_data_pointer(address, torch.device("cpu"), size)
    storage.on_host = False
    return storage


def _laid_out_as(tensor: Tensor, storage: Any) -> Tensor:
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(storage, *layout)


def same_memory(tensor: Tensor) -> Tensor:
    """The result does not keep it from being freed or handed out again."""
    storage = tensor.untyped_storage()
    return _laid_out_as(tensor, _storage_at(storage.data_ptr(), storage.nbytes()))


def weak_ref(tensor: Tensor) -> Tensor:
    with audit.unobserved():
        return same_memory(tensor)


class Pool:
    """What a capture frees goes to later operators and later graphs, whose replays overwrite it."""

    def __init__(self) -> None:
        self._free: list[Tensor] = []  # by size
        # A tensor may be freed on any thread, as gloo's are, and at any line of this one by the
        # garbage collector. So a release only appends, and `holding` alone touches the sorted list.
        self._released: deque[Tensor] = deque()

    def holding(self, value: Tensor) -> Tensor:
        """A copy in the pool's memory."""
        while self._released:
            insort(self._free, self._released.popleft(), key=Tensor.numel)
        size = value.untyped_storage().nbytes()
        place = bisect_left(self._free, size, key=Tensor.numel)
        fits = place < len(self._free)
        block = self._free.pop(place) if fits else torch.empty(size, dtype=torch.uint8)
        storage = _storage_at(block.data_ptr(), size)
        storage.pool = self
        weakref.finalize(storage, self._released.append, block).atexit = False
        return _laid_out_as(value, storage).copy_(value)
