"""A graph for each pass of a drafter after its first, in a step that has no graph as a whole.

On a busy server many steps hold a prefill. The first pass reads it, but the others are like any.
"""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.autoregressive.cudagraph_utils import SpeculatorCudaGraphManager

from vllm_ascend_spec.ascend.attention.paged.metadata import metadata_for_graph
from vllm_ascend_spec.ascend.graphs.shapes import GraphShapes
from vllm_ascend_spec.speculation.config import spec_config


@dataclass(frozen=True, kw_only=True)
class _Key(BatchExecutionDescriptor):
    width: int


def _key(requests: int, width: int) -> _Key:
    return _Key(CUDAGraphMode.FULL, requests, requests, 1, width=width)


class LaterPasses(SpeculatorCudaGraphManager):
    def __init__(self, config: Any, device: torch.device) -> None:
        self._shapes = GraphShapes(config)
        self._method_k = spec_config(config).method_k
        self._kv_len: int | None = None  # A bound on this step's KV lengths.
        super().__init__(config, device, CUDAGraphMode.FULL_DECODE_ONLY, {1: 1})

    def prepare(self, batch: InputBatch | None) -> None:
        self._kv_len = None
        if batch is not None:
            longest = int(batch.seq_lens_cpu_upper_bound.numpy().max(initial=0))
            self._kv_len = longest + self._method_k + 1

    def _init_candidates(self) -> None:
        """`capture` lists them, a width at a time."""

    def capture(self, *args: Any, **kwargs: Any) -> None:
        for width in reversed(self._shapes.widths):
            run = [_key(requests, width) for requests in reversed(self._shapes.sizes[0])]
            self._capture_descs = {CUDAGraphMode.FULL: run}
            with metadata_for_graph(width):
                super().capture(*args, **kwargs)

    def dispatch(
        self, requests: int, rows: int, *args: Any, **kwargs: Any
    ) -> BatchExecutionDescriptor:
        """There are more rows than requests where another rank that shares experts has more."""
        if self._graphs_captured and self._kv_len and (shape := self._shapes.fit(rows, 0)):
            return _key(shape.requests, self._shapes.width(self._kv_len))
        return super().dispatch(requests, rows, *args, **kwargs)
