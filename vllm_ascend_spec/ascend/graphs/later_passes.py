"""A graph for each pass of a drafter after its first, in a step that has no graph as a whole.

On a busy server many steps hold a prefill. The first pass reads it, but the others are like any.
"""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.spec_decode.autoregressive.cudagraph_utils import SpeculatorCudaGraphManager

from vllm_ascend_spec.ascend.attention.paged.metadata import for_a_graph
from vllm_ascend_spec.ascend.graphs.shapes import GraphShapes


@dataclass(frozen=True, kw_only=True)
class _Key(BatchExecutionDescriptor):
    width: int


def _key(requests: int, width: int) -> _Key:
    return _Key(CUDAGraphMode.FULL, requests, requests, 1, width=width)


class LaterPasses(SpeculatorCudaGraphManager):
    keys: int | None = None  # the most of any request in this step; None inside a step's own graph

    def __init__(self, config: Any, device: torch.device) -> None:
        self._shapes = GraphShapes(config)
        super().__init__(config, device, CUDAGraphMode.FULL_DECODE_ONLY, {1: 1})

    def _init_candidates(self) -> None:
        """`capture` lists them, a width at a time."""

    def capture(self, *args: Any, **kwargs: Any) -> None:
        for width in reversed(self._shapes.widths):
            run = [_key(requests, width) for requests in reversed(self._shapes.sizes[0])]
            self._capture_descs = {CUDAGraphMode.FULL: run}
            with for_a_graph(width):
                super().capture(*args, **kwargs)

    def dispatch(
        self, requests: int, rows: int, *args: Any, **kwargs: Any
    ) -> BatchExecutionDescriptor:
        """There are more rows than requests where another rank that shares experts has more."""
        if self._graphs_captured and self.keys and (shape := self._shapes.fit(rows, 0)):
            return _key(shape.requests, self._shapes.width(self.keys))
        return super().dispatch(requests, rows, *args, **kwargs)
