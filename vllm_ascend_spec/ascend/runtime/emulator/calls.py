"""Records calls of our C++ operators, so that a graph can replay many of them in one call to C++.

Each operator streams its weights through every CPU cache, so Python and torch's dispatcher start
cold at the next one. For a small model that costs more than the arithmetic does.
"""

import ctypes
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


@cache
def _library() -> ctypes.CDLL:
    spec: Any = find_spec("vllm_ascend_spec.ascend.runtime.emulator._cpu_kernels")
    library = ctypes.CDLL(spec.origin)
    library.ascend_spec_run.restype = ctypes.c_char_p
    return library


class RecordedCall:
    """An operator call that is stored in C++.

    Each run checks the arguments again, and writes the results straight into `outputs`.
    """

    def __init__(self, name: str, args: Any, kwargs: Any, outputs: list[Tensor]) -> None:
        self.address = ctypes.c_void_p()
        self._forget = _library().ascend_spec_forget
        recorder = getattr(torch.ops.ascend_spec, f"record_{name}").default
        self.address.value = recorder(outputs, *args, **kwargs)

    def __del__(self) -> None:
        self._forget(self.address)


def record(operator: Any, args: Any, kwargs: Any, outputs: list[Tensor]) -> RecordedCall | None:
    """Records a call without running it. Returns None if our C++ has no such operator."""
    if operator is torch.ops.aten.contiguous.default:
        return _record_copy(outputs[0], args[0])
    if operator is torch.ops.aten.copy_.default:
        return _record_copy(*args[:2])
    if getattr(operator, "namespace", None) == "ascend_spec":
        return RecordedCall(operator.overloadpacket.__name__, args, kwargs, outputs)
    return None


def _record_copy(to: Tensor, source: Any) -> RecordedCall | None:
    """Records a copy of contiguous rows of floats. Returns None for any other kind of copy."""
    alike = isinstance(source, Tensor) and (source.shape, source.dtype) == (to.shape, to.dtype)
    if not (alike and to.dtype in _FLOATS and to.dim() and to.numel()):
        return None
    if not (to.is_contiguous() and source[0].is_contiguous()):
        return None
    return RecordedCall("copy_rows", [source.view(len(to), -1)], {}, [to.view(len(to), -1)])


class Run:
    """A sequence of recorded calls that runs, in order, in a single call to C++."""

    def __init__(self, calls: Sequence[RecordedCall]) -> None:
        self._calls = calls  # keeps the calls alive, since their addresses would otherwise dangle
        self._addresses = (ctypes.c_void_p * len(calls))(*(call.address for call in calls))

    def __call__(self) -> None:
        if problem := _library().ascend_spec_run(self._addresses, len(self._addresses)):
            raise RuntimeError(problem.decode())
