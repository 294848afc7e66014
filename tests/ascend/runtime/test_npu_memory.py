"""Sleep's calls of CANN, against a library that is built from the vendor's own declarations."""

import ctypes
import subprocess
from pathlib import Path

import pytest

from tests.support import vendor
from vllm_ascend_spec.ascend.runtime.npu_memory import Segments
from vllm_ascend_spec.ascend.runtime.releasable import Span

PAGE, DEVICE = 2 * 2**20, 3  # as in acl_memory.cpp


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    built, source = tmp_path_factory.mktemp("acl") / "libacl.so", "acl_memory.cpp"
    flags = ["-std=c++17", "-shared", "-fPIC", f"-I{vendor.torch_npu_folder()}/include"]
    subprocess.run(["c++", *flags, Path(__file__).with_name(source), "-o", built], check=True)
    return ctypes.CDLL(built)


@pytest.fixture
def free(library):
    """The device's free bytes. Every test must leave them, and its addresses, as it found them."""
    free = ctypes.c_size_t.in_dll(library, "free_bytes")
    free.value = 4 * PAGE
    yield free
    assert (free.value, ctypes.c_size_t.in_dll(library, "reserved_ranges").value) == (4 * PAGE, 0)


def test_what_was_backed_up_returns_at_its_address(library, free):
    segments = Segments(library, DEVICE)
    start = segments.allocate(PAGE + 1)
    assert free.value == 2 * PAGE
    ctypes.memmove(start + PAGE - 2, b"keptlost", 8)
    restore = segments.back_up([Span(start + PAGE - 2, 4)])
    segments.unmap(start)
    assert free.value == 4 * PAGE
    segments.map(start)
    restore()
    assert ctypes.string_at(start + PAGE - 2, 8) == b"kept\0\0\0\0"
    segments.free(start)


def test_waking_can_be_tried_again_once_the_trainer_has_made_room(library, free):
    segments = Segments(library, DEVICE)
    starts = [segments.allocate(2 * PAGE) for _ in range(2)]
    for start in starts:
        segments.unmap(start)
    free.value -= PAGE
    with pytest.raises(RuntimeError, match=r"aclrtMallocPhysical failed.*other processes hold"):
        list(map(segments.map, starts))
    free.value += PAGE
    list(map(segments.map, starts))
    assert free.value == 0
    list(map(segments.free, starts))


def test_an_allocation_that_fails_keeps_no_addresses(library, free):
    with pytest.raises(RuntimeError, match="gpu-memory-utilization"):
        Segments(library, DEVICE).allocate(5 * PAGE)
