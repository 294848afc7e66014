"""Runs a drafter whole on every rank, under a target that is split between them."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from vllm.distributed import parallel_state
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_ascend_spec import upstream


class DraftParallelism:
    """An unsplit drafter makes no collective call. Its inputs are the same on all ranks, and so
    are its drafts, just as vLLM's samples are."""

    def __init__(self, vllm_config: Any) -> None:
        self._target_group = parallel_state.get_tp_group()
        wanted = vllm_config.speculative_config.draft_tensor_parallel_size
        self.unsplit = wanted == 1 and self._target_group.world_size > 1

    def scope(self) -> AbstractContextManager[None]:
        """Layers that are built or run in here see the drafter's group."""
        return upstream.tensor_parallel_group(_Alone()) if self.unsplit else nullcontext()

    def whole(self, layer: nn.Module | None) -> nn.Module | None:
        """An unsplit copy of the target's embedding or head. Every rank must call this."""
        if not isinstance(layer, VocabParallelEmbedding):
            return layer
        rows = self._target_group.all_gather(layer.weight.data, dim=0)[: layer.num_embeddings]
        with torch.device(rows.device):
            copy = type(layer)(*rows.shape, params_dtype=rows.dtype, disable_tp=True)
        copy.weight_loader(copy.weight, rows)
        return copy


class _Alone:
    """A tensor-parallel group of one. A real one would need every rank of the world to make it,
    and under pipeline parallelism only the last stage has a drafter."""

    world_size = 1
    rank_in_group = 0
    is_first_rank = is_last_rank = True
    device_communicator = None

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def all_gather(self, tensor: torch.Tensor, dim: int = -1) -> torch.Tensor:
        return tensor

    def graph_capture(self, context: Any) -> AbstractContextManager[Any]:
        return nullcontext(context)
