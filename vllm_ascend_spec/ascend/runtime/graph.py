"""The replacement for `torch.cuda.CUDAGraph`, on an NPU and on the CPU back end alike.

Ascend's attention operator takes its KV lengths as a list on the host, so capture fixes them in the
graph. They change only through an *update*, which issues each attention call again. Our mask hides
everything past a request's true length, so any upper bound will do. An update therefore adds some
slack to each length, and most replays need no update.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from operator import gt
from types import ModuleType
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_MIN_SLACK = 128  # tokens that an update adds to each KV length
_STEPS_OF_SLACK = 16  # the slack lasts this many steps even if every draft token is accepted
_MAX_WASTE = 1.25  # the largest ratio of the current bounds' sum to the sum after an update

# Takes a KV length for each request, and returns the keyword arguments of an attention call that
# follow from them.
HostArguments = Callable[[list[int]], dict[str, Any]]


@dataclass
class LatestBatch:
    """What a metadata builder knows on the host about the last batch that it was given.

    vLLM builds a batch's metadata and then replays a graph with no argument. So a builder keeps one
    of these and overwrites it, as vLLM's own builders do with their persistent device buffers.
    """

    # [requests]; upper bounds on the KV lengths
    kv_lens: np.ndarray = field(default_factory=lambda: np.zeros(0))


class Graph:
    """An NPU graph whose attention calls can be updated with new KV lengths.

    It does not use torch_npu's `auto_dispatch_capture`, whose replay needs an event for every
    attention call even when nothing is updated. It uses the other order that CANN allows: update
    first, then replay.
    """

    # `Device.graph_class` is a subclass that sets these two.
    runtime: ClassVar[ModuleType]
    weak_ref: ClassVar[Callable[[Tensor], Tensor]]

    under_capture: ClassVar["Graph | None"] = None
    num_captured: ClassVar[int] = 0  # by `capture_and_replay`, in this process

    def __init__(self) -> None:
        self.captured = self.runtime.NPUGraph()
        # For each attention call: its task group, a function that issues it, and what to change.
        self._calls: list[tuple[Any, Callable[..., Any], HostArguments]] = []
        self._latest = LatestBatch()
        self._bounds: list[int] = []  # the KV lengths of the last update, with their slack
        self._slack = _MIN_SLACK
        self._max_kv_len = 0
        # The size and type of the workspace for each kind of attention call.
        self.workspaces: dict[str, tuple[torch.Size, torch.dtype]] = {}

    @contextmanager
    def capture(self, pool: Any = None, stream: Any = None) -> Iterator[None]:
        Graph.under_capture = self
        try:
            with self.runtime.graph(self.captured, pool, stream):
                yield
        finally:
            Graph.under_capture = None

    @contextmanager
    def capture_and_replay(self, pool: Any = None, stream: Any = None) -> Iterator[None]:
        """Replaces `torch.cuda.graph`, and replays the graph once on the capture's own inputs.

        The driver builds a graph's queues at its first replay. That is slow and may fail, as may
        an update, so neither is left to a request.
        """
        with self.capture(pool, stream):
            yield
        self.replay(np.zeros(0, dtype=int))  # Every request is padding.
        Graph.num_captured += 1

    def add_attention(
        self,
        call: partial[Tensor],
        host_arguments: HostArguments,
        latest: LatestBatch,
        *,
        requests: int,
        rows: int,  # the query length of a request
        width: int,  # the largest KV length that the call's block table covers
    ) -> Tensor:
        """Captures an attention call so that it can be updated later, and returns its output.

        All calls of a graph serve the same requests, so they share their bounds.
        """
        stream = self.runtime.current_stream()
        self.runtime.graph_task_group_begin(stream)
        output = call()
        group = self.runtime.graph_task_group_end(stream)
        # Strong references would stop the graph's memory pool from reusing any layer's tensors.
        args, kwargs = tree_map_only(Tensor, type(self).weak_ref, (call.args, call.keywords))
        self._calls.append((group, partial(call.func, *args, **kwargs), host_arguments))
        self._latest = latest
        self._bounds = [0] * requests
        self._slack = max(self._slack, _STEPS_OF_SLACK * rows)
        self._max_kv_len = width
        return output

    def replay(self, kv_lens: np.ndarray | None = None) -> None:
        """Replays the graph, after an update if its attention calls need one.

        `kv_lens` has an upper bound for each request but those of padding. A caller that has just
        built the batch's attention metadata can leave it out.
        """
        if self._calls:
            needed = (self._latest.kv_lens if kv_lens is None else kv_lens).tolist()
            if self._is_outdated(needed):
                padding = [0] * (len(self._bounds) - len(needed))
                self._bounds = [length + self._slack for length in needed + padding]
                self.update([min(bound, self._max_kv_len) for bound in self._bounds])
        self.captured.replay()

    def _is_outdated(self, needed: list[int]) -> bool:
        """Whether a request has outgrown its bound, or the bounds are wastefully large."""
        # A bound of 0 means that the graph still has the KV lengths of its capture.
        is_outgrown = not self._bounds[0] or any(map(gt, needed, self._bounds))
        sum_after_update = sum(needed) + self._slack * len(self._bounds)
        return is_outgrown or sum(self._bounds) > _MAX_WASTE * sum_after_update

    def update(self, kv_lens: list[int]) -> None:
        """Issues every attention call again with these KV lengths."""
        # Only the streams wait. The host issues the update while earlier graphs still run.
        runtime = self.runtime
        main = runtime.current_stream()
        side = self._update_stream()
        side.wait_stream(main)
        with runtime.stream(side):
            for group, issue, host_arguments in self._calls:
                runtime.graph_task_update_begin(side, group)
                try:
                    issue(**host_arguments(kv_lens))
                finally:
                    runtime.graph_task_update_end(side)
        main.wait_stream(side)

    @classmethod
    @cache
    def _update_stream(cls) -> Any:
        return cls.runtime.Stream()
