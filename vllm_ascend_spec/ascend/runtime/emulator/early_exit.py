"""Leaves a stretch of work on a flag in device memory, eagerly and in a graph.

This is a short cut of the CPU back end. An NPU's host would have to wait for the flag, and its
graphs have no branches.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from torch import Tensor

from vllm_ascend_spec.ascend.runtime.emulator import graph


class _Leave(Exception):
    """Unwinds eager work to the end of its scope."""


class CpuEarlyExit:
    def __init__(self) -> None:
        self._is_in_scope = False

    @contextmanager
    def scope(self) -> Iterator[None]:
        self._is_in_scope = True
        try:
            with suppress(_Leave):
                yield
        finally:
            self._is_in_scope = False
        if graph.is_capturing():
            graph.add_gate(None)

    def leave_unless(self, flag: Tensor) -> None:
        assert self._is_in_scope
        if graph.is_capturing():
            graph.add_gate(flag)
        elif not flag:
            raise _Leave
