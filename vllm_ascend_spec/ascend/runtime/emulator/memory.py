"""Emulates a graph's memory on an NPU: it is known by address alone, and graphs share it."""

import weakref
from bisect import bisect_left, insort
from collections import deque
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_spec.ascend.runtime.emulator import audit
from vllm_ascend_spec.ascend.runtime.emulator.storage import Storage


def _storage_at(address: int, size: int) -> Storage:
    """Returns a storage that does not own its memory, and that the audit counts as the device's."""
    storage: Any = torch._C._construct_storage_from_data_pointer(address, torch.device("cpu"), size)
    storage.on_host = False
    return storage


def _laid_out_as(tensor: Tensor, storage: torch.UntypedStorage) -> Tensor:
    """Returns a view of `storage` with the dtype, offset, shape and strides of `tensor`."""
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(storage, *layout)


def unowned_alias(tensor: Tensor) -> Tensor:
    """Returns an alias of `tensor` that does not stop its memory from being freed or reused."""
    storage = tensor.untyped_storage()
    return _laid_out_as(tensor, _storage_at(storage.data_ptr(), storage.nbytes()))


def weak_ref(tensor: Tensor) -> Tensor:
    """Emulates torch_npu's `_weak_ref_tensor`."""
    with audit.unobserved():
        return unowned_alias(tensor)


class Pool:
    """The memory pool of one or more graphs.

    Memory that is freed during a capture goes to later operators and later graphs, whose replays
    overwrite it.
    """

    def __init__(self) -> None:
        self._free: list[Tensor] = []  # sorted by size
        # A tensor may be freed on any thread, as gloo's are, and the garbage collector may free one
        # at any line of this thread. So a release only appends to this queue, and only
        # `allocate_copy` touches the sorted list.
        self._released: deque[Tensor] = deque()

    def allocate_copy(self, value: Tensor) -> Tensor:
        """Returns a copy of `value` in the smallest free block that fits, or in a new block."""
        while self._released:
            insort(self._free, self._released.popleft(), key=Tensor.numel)
        size = value.untyped_storage().nbytes()
        index = bisect_left(self._free, size, key=Tensor.numel)
        fits = index < len(self._free)
        block = self._free.pop(index) if fits else torch.empty(size, dtype=torch.uint8)
        storage = _storage_at(block.data_ptr(), size)
        storage.pool = self
        weakref.finalize(storage, self._released.append, block).atexit = False
        return _laid_out_as(value, storage).copy_(value)
