"""The replacement for `torch.cuda.CUDAGraph`, on an NPU and on the CPU back end alike.

Ascend's attention operator takes its KV lengths as a list on the host, so capture fixes them in the
graph. They change only through an *update*, which issues each attention call again. Our mask hides
everything past a request's true length, so any upper bound will do. An update therefore adds some
slack to each length, and most replays need no update.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from operator import gt
from types import ModuleType
from typing import Any, ClassVar

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_map_only

_MIN_SLACK = 128  # tokens that an update adds to each KV length
_STEPS_OF_SLACK = 16  # the slack lasts this many steps even if every draft token is accepted
_MAX_WASTE = 1.25  # the largest ratio of the current bounds' sum to the sum after an update


class Graph:
    """An NPU graph whose attention calls can be updated with new KV lengths.

    It does not use torch_npu's `auto_dispatch_capture`, whose replay needs an event for every
    attention call even when nothing is updated. It uses the other order that CANN allows: update
    first, then replay.
    """

    # `Device.torch_names` makes a subclass that sets these two.
    runtime: ClassVar[ModuleType]
    weak_ref: ClassVar[Callable[[Tensor], Tensor]]

    under_capture: ClassVar["Graph | None"] = None
    # [requests]; upper bounds on the KV lengths of the next replay, without padding requests.
    kv_lens: ClassVar[np.ndarray] = np.zeros(0)

    def __init__(self) -> None:
        self.captured = self.runtime.NPUGraph()
        # For each attention call: the handle of its task group, and a function that issues it.
        self._calls: list[tuple[Any, Callable[..., Any]]] = []
        self._bounds: list[int] = []  # the KV lengths of the last update, with their slack
        self._slack = _MIN_SLACK
        self._max_kv_len = 0

    @contextmanager
    def capture(self, pool: Any = None, stream: Any = None) -> Iterator[None]:
        Graph.under_capture = self
        try:
            with self.runtime.graph(self.captured, pool, stream):
                yield
        finally:
            Graph.under_capture = None

    def add_attention(self, call: partial[Tensor], rows: int, width: int) -> Tensor:
        """Captures an attention call so that it can be updated later, and returns its output.

        `rows` is the query length of a request, and `width` is the largest KV length that the
        call's block table covers.
        """
        stream = self.runtime.current_stream()
        self.runtime.graph_task_group_begin(stream)
        output = call()
        group = self.runtime.graph_task_group_end(stream)
        # Strong references would stop the graph's memory pool from reusing any layer's tensors.
        args, kwargs = tree_map_only(Tensor, type(self).weak_ref, (call.args, call.keywords))
        self._calls.append((group, partial(call.func, *args, **kwargs)))
        self._bounds = [0] * len(kwargs["actual_seq_lengths_kv"])
        self._slack = max(self._slack, _STEPS_OF_SLACK * rows)
        self._max_kv_len = width
        return output

    def replay(self) -> None:
        if self._calls and self._is_outdated(needed := Graph.kv_lens.tolist()):
            padding = [0] * (len(self._bounds) - len(needed))
            self._bounds = [length + self._slack for length in needed + padding]
            self._update([min(bound, self._max_kv_len) for bound in self._bounds])
        self.captured.replay()

    def _is_outdated(self, needed: list[int]) -> bool:
        """Whether a request has outgrown its bound, or the bounds are wastefully large."""
        is_outgrown = any(map(gt, needed, self._bounds))
        sum_after_update = sum(needed) + self._slack * len(self._bounds)
        return is_outgrown or sum(self._bounds) > _MAX_WASTE * sum_after_update

    def _update(self, kv_lens: list[int]) -> None:
        """Issues every attention call again with these KV lengths."""
        # Only the streams wait. The host issues the update while earlier graphs still run.
        runtime = self.runtime
        main = runtime.current_stream()
        side = self._update_stream()
        side.wait_stream(main)
        with runtime.stream(side):
            for group, issue in self._calls:
                runtime.graph_task_update_begin(side, group)
                try:
                    issue(actual_seq_lengths_kv=kv_lens)
                finally:
                    runtime.graph_task_update_end(side)
        main.wait_stream(side)

    @classmethod
    @cache
    def _update_stream(cls) -> Any:
        return cls.runtime.Stream()
