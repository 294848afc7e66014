"""The graph that is captured and replayed, on an NPU and on the host alike.

Attention takes its KV lengths from the host, so a graph holds them until each call is issued again.
Under our mask any upper bound will do, so they are given slack and most replays need no update.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from operator import gt
from typing import Any, ClassVar

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_map_only

_LEAST_SLACK = 128  # keys
_STEPS_OF_SLACK = 16  # if every draft is accepted
_MAX_WASTE = 1.25  # the keys read, over what an update would leave


class Graph:
    """Not torch_npu's `auto_dispatch_capture`, whose replay needs an event for every attention call
    even when nothing is updated. This is CANN's other order: update first, then replay."""

    # A device's subclass names these two.
    runtime: ClassVar[Any]
    weak_ref: ClassVar[Callable[[Tensor], Tensor]]

    under_capture: ClassVar["Graph | None"] = None
    kv_lens: ClassVar[np.ndarray] = np.zeros(0)  # bounds for the next replay, without its padding

    def __init__(self) -> None:
        self.captured = self.runtime.NPUGraph()
        self._calls: list[tuple[Any, Callable[..., Any]]] = []  # a task group, and what issues it
        self._bounds: list[int] = []
        self._slack, self._width = _LEAST_SLACK, 0

    @contextmanager
    def capture(self, pool: Any = None, stream: Any = None) -> Iterator[None]:
        Graph.under_capture = self
        try:
            with self.runtime.graph(self.captured, pool, stream):
                yield
        finally:
            Graph.under_capture = None

    def add_attention(self, call: partial[Tensor], rows: int, width: int) -> Tensor:
        """Captures it so that it can take other lengths, up to `width` keys."""
        stream = self.runtime.current_stream()
        self.runtime.graph_task_group_begin(stream)
        output = call()
        group = self.runtime.graph_task_group_end(stream)
        # Real references would keep every layer's tensors out of the pool.
        args, named = tree_map_only(Tensor, type(self).weak_ref, (call.args, call.keywords))
        self._calls.append((group, partial(call.func, *args, **named)))
        self._bounds = [0] * len(named["actual_seq_lengths_kv"])
        self._slack, self._width = max(self._slack, _STEPS_OF_SLACK * rows), width
        return output

    def replay(self) -> None:
        if self._calls and self._is_outdated(needed := Graph.kv_lens.tolist()):
            padding = [0] * (len(self._bounds) - len(needed))
            self._bounds = [length + self._slack for length in needed + padding]
            self._update([min(bound, self._width) for bound in self._bounds])
        self.captured.replay()

    def _is_outdated(self, needed: list[int]) -> bool:
        fresh = sum(needed) + self._slack * len(self._bounds)
        return any(map(gt, needed, self._bounds)) or sum(self._bounds) > _MAX_WASTE * fresh

    def _update(self, lens: list[int]) -> None:
        # The device waits, not the host, which issues these while earlier graphs still run.
        runtime, main, side = self.runtime, self.runtime.current_stream(), self._update_stream()
        side.wait_stream(main)
        with runtime.stream(side):
            for group, issue in self._calls:
                runtime.graph_task_update_begin(side, group)
                try:
                    issue(actual_seq_lengths_kv=lens)
                finally:
                    runtime.graph_task_update_end(side)
        main.wait_stream(side)

    @classmethod
    @cache
    def _update_stream(cls) -> Any:
        return cls.runtime.Stream()
