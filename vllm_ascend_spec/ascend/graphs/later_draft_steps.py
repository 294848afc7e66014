"""Graphs for a drafter's draft steps after the first, in a step that otherwise runs eagerly.

On a busy server, many steps hold a prefill. Only the first draft step reads the prompt. The later
ones have one row for each request, as in any other step, so they can replay a graph.
"""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.autoregressive.cudagraph_utils import SpeculatorCudaGraphManager

from vllm_ascend_spec.ascend.attention.paged.metadata import metadata_for_graph
from vllm_ascend_spec.ascend.graphs.shapes import GraphShapes
from vllm_ascend_spec.speculation.config import spec_config


@dataclass(frozen=True, kw_only=True)
class _Key(BatchExecutionDescriptor):
    width: int  # The longest KV length that the graph serves.


def _key(requests: int, width: int) -> _Key:
    return _Key(CUDAGraphMode.FULL, requests, requests, 1, width=width)


class LaterDraftSteps(SpeculatorCudaGraphManager):
    """vLLM's graph manager for a drafter, with our batch sizes and KV widths."""

    def __init__(self, config: VllmConfig, device: torch.device) -> None:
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
        """Does nothing, because `capture` lists the graphs for one width at a time."""

    def capture(self, *args: Any, **kwargs: Any) -> None:
        for width in reversed(self._shapes.widths):
            keys = [_key(requests, width) for requests in reversed(self._shapes.sizes[0])]
            self._capture_descs = {CUDAGraphMode.FULL: keys}
            with metadata_for_graph(width):
                super().capture(*args, **kwargs)

    def dispatch(
        self, requests: int, rows: int, *args: Any, **kwargs: Any
    ) -> BatchExecutionDescriptor:
        """Picks a graph by `rows`, which may exceed `requests` on a rank that shares experts."""
        if self._graphs_captured and self._kv_len and (shape := self._shapes.fit(rows, 0)):
            return _key(shape.requests, self._shapes.width(self._kv_len))
        return super().dispatch(requests, rows, *args, **kwargs)
