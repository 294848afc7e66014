"""A `ReleasablePool` on the CPU. Released memory faults when it is touched, as on an NPU."""

import ctypes
import gc
import mmap
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from vllm_ascend_spec import environment
from vllm_ascend_spec.ascend.runtime.releasable import ReleasablePool, Span

_LIBC = ctypes.CDLL(None, use_errno=True)
_NO_ACCESS = 0
_NAN_BYTE = 0xFF  # These bytes make a NaN in every float type.


def _storages() -> dict[int, torch.UntypedStorage]:
    """Returns the storages of this process's tensors, by address. The CPU's allocator has no pools
    that could list them."""
    tensors = (each for each in gc.get_objects() if issubclass(type(each), torch.Tensor))
    storages = (each.untyped_storage() for each in tensors if each.is_cpu)
    return {each.data_ptr(): each for each in storages if each.nbytes()}


def _bytes_at(span: Span) -> "ctypes.Array[ctypes.c_char]":
    return (ctypes.c_char * span.size).from_address(span.address)


def _call(function: Callable[..., int], span: Span, argument: int) -> None:
    if function(ctypes.c_void_p(span.address), ctypes.c_size_t(span.size), argument):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class CpuPool(ReleasablePool):
    def __init__(self) -> None:
        self._storages: list[torch.UntypedStorage] = []  # Holding them keeps their addresses ours.

    @contextmanager
    def collecting(self) -> Iterator[None]:
        earlier = _storages()
        yield
        gc.collect()
        self._storages = [each for address, each in _storages().items() if address not in earlier]

    def allocations(self) -> list[Span]:
        return [Span(each.data_ptr(), each.nbytes()) for each in self._storages]

    def _whole_pages(self) -> Iterator[Span]:
        """Leaves out the pages that a storage shares with other memory."""
        for address, size in self.allocations():
            first = -(-address // mmap.PAGESIZE) * mmap.PAGESIZE
            if (length := (address + size - first) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
                yield Span(first, length)

    def back_up(self, spans: Sequence[Span]) -> Callable[[], None]:
        file = tempfile.TemporaryFile()  # noqa: SIM115  A copy in memory would free nothing.
        for span in spans:
            file.write(_bytes_at(span))

        def copy_back() -> None:
            with file:
                file.seek(0)
                for span in spans:
                    file.readinto(_bytes_at(span))

        return copy_back

    def release(self) -> None:
        for pages in self._whole_pages():
            _call(_LIBC.madvise, pages, mmap.MADV_DONTNEED)
            _call(_LIBC.mprotect, pages, _NO_ACCESS)

    def take_again(self) -> None:
        for pages in self._whole_pages():
            _call(_LIBC.mprotect, pages, mmap.PROT_READ | mmap.PROT_WRITE)
        for address, size in self.allocations() if environment.rehearsal() else ():
            ctypes.memset(address, _NAN_BYTE, size)
