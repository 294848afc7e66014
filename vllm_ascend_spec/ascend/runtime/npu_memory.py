"""A `ReleasablePool` on an NPU, from CANN's virtual memory under a pool of torch's allocator.

The types and constants are those of CANN's acl/acl_rt.h.
"""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

import numpy as np
from vllm.utils.math_utils import round_up

from vllm_ascend_spec.ascend.runtime.releasable import ReleasablePool, Span
from vllm_ascend_spec.logs import logger

_HUGE_PAGES_IN_HBM = 4  # ACL_HBM_MEM_HUGE
_ON_A_DEVICE = 1  # ACL_MEM_LOCATION_TYPE_DEVICE
_SMALLEST_GRANULARITY = 0  # ACL_RT_MEM_ALLOC_GRANULARITY_MINIMUM
_TO_DEVICE, _TO_HOST = 1, 2  # aclrtMemcpyKind
# The two functions of an allocator for torch. Their last arguments are the device and the stream.
_Allocate = ctypes.CFUNCTYPE(c_void_p, c_size_t, c_int, c_void_p)
_Free = ctypes.CFUNCTYPE(None, c_void_p, c_size_t, c_int, c_void_p)


class _Properties(ctypes.Structure):
    """aclrtPhysicalMemProp, with its location spelt out."""

    _fields_ = (
        ("handle_type", c_int),
        ("allocation_type", c_int),
        ("attribute", c_int),
        ("location_id", c_uint32),
        ("location_type", c_int),
        ("reserve", c_uint64),
    )


class Segments:
    """Ranges of a device's addresses, each with physical memory mapped under it or without."""

    def __init__(self, library: ctypes.CDLL, device: int) -> None:
        self._library = library
        self._properties = _Properties(
            attribute=_HUGE_PAGES_IN_HBM, location_id=device, location_type=_ON_A_DEVICE
        )
        self.sizes: dict[int, int] = {}  # by address
        self._handles: dict[int, c_void_p] = {}  # of the physical memory, by address

    def _call(self, name: str, *args: Any) -> None:
        if code := getattr(self._library, name)(*args):
            raise RuntimeError(
                f"CANN's {name} failed with error {code}. If the NPU's memory is short, free what "
                "other processes hold, or lower --gpu-memory-utilization."
            )

    def allocate(self, size: int) -> int:
        page, start = c_size_t(), c_void_p()
        properties = byref(self._properties)
        self._call(
            "aclrtMemGetAllocationGranularity", properties, _SMALLEST_GRANULARITY, byref(page)
        )
        size = round_up(size, page.value)
        anywhere = c_size_t(0), None, c_uint64(0)  # No alignment, preferred address or flag.
        self._call("aclrtReserveMemAddress", byref(start), c_size_t(size), *anywhere)
        assert start.value is not None
        self.sizes[start.value] = size
        try:
            self.map(start.value)
        except RuntimeError:
            self.free(start.value)
            raise
        return start.value

    def free(self, address: int) -> None:
        self.unmap(address)
        del self.sizes[address]
        self._call("aclrtReleaseMemAddress", c_void_p(address))

    def map(self, address: int) -> None:
        if address in self._handles:  # An earlier attempt to wake has got this far.
            return
        handle, size, flags = c_void_p(), c_size_t(self.sizes[address]), c_uint64(0)
        self._call("aclrtMallocPhysical", byref(handle), size, byref(self._properties), flags)
        self._call("aclrtMapMem", c_void_p(address), size, c_size_t(0), handle, flags)
        self._handles[address] = handle

    def unmap(self, address: int) -> None:
        if (handle := self._handles.pop(address, None)) is not None:
            self._call("aclrtUnmapMem", c_void_p(address))
            self._call("aclrtFreePhysical", handle)

    def back_up(self, spans: Sequence[Span]) -> Callable[[], None]:
        copies = [np.empty(span.size, dtype=np.uint8) for span in spans]

        def copy_all(direction: int) -> None:
            for span, values in zip(spans, copies, strict=True):
                host, device = c_void_p(values.ctypes.data), c_void_p(span.address)
                to, source = (host, device) if direction == _TO_HOST else (device, host)
                size = c_size_t(span.size)
                self._call("aclrtMemcpy", to, size, source, size, direction)

        copy_all(_TO_HOST)
        return lambda: copy_all(_TO_DEVICE)


class NpuPool(ReleasablePool):
    def __init__(self, torch_npu: Any) -> None:
        self._npu = torch_npu.npu
        self._segments = Segments(ctypes.CDLL("libascendcl.so"), self._npu.current_device())
        self._in_use: list[int] = []  # The segments that hold a tensor.
        self._functions = _Allocate(self._allocate), _Free(lambda at, *_: self._segments.free(at))
        addresses = (ctypes.cast(each, c_void_p).value for each in self._functions)
        self._allocator = torch_npu._C._npu_customAllocator(*addresses)
        self._pool = self._npu.MemPool(self._allocator)
        # Never freed: at exit, torch would call these Python callbacks after the interpreter ends.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def _allocate(self, size: int, device: int, stream: int) -> int | None:
        try:
            return self._segments.allocate(size)
        except RuntimeError as error:  # No exception passes through torch, which raises its own.
            logger.error("%s", error)
            return None

    @contextmanager
    def collecting(self) -> Iterator[None]:
        with self._npu.use_mem_pool(self._pool):
            yield
        # torch keeps a pool's empty segments, such as those of weights that have since been packed.
        self._npu.synchronize()
        self._in_use = [each["address"] for each in self._pool.snapshot() if each["allocated_size"]]
        for address in self._segments.sizes.keys() - set(self._in_use):
            self._segments.unmap(address)

    def allocations(self) -> list[Span]:
        found = []
        for segment in self._pool.snapshot():
            address = segment["address"]
            for block in segment["blocks"]:
                if block["state"] == "active_allocated":
                    found.append(Span(address, block["size"]))
                address += block["size"]
        return found

    def back_up(self, spans: Sequence[Span]) -> Callable[[], None]:
        return self._segments.back_up(spans)

    def release(self) -> None:
        for address in self._in_use:
            self._segments.unmap(address)
        self._npu.empty_cache()

    def take_again(self) -> None:
        self._npu.empty_cache()
        for address in self._in_use:
            self._segments.map(address)
