"""Runs an unsharded drafter on every rank of a tensor-parallel target."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.distributed import parallel_state
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_ascend_spec import upstream
from vllm_ascend_spec.speculation.methods.borrowed import Source


class DraftParallelism:
    """Implements `draft_tensor_parallel_size` of 1 under a tensor-parallel target.

    An unsplit drafter makes no collective call. Its inputs are the same on all ranks, and so are
    its draft tokens, just as vLLM's sampled tokens are.
    """

    def __init__(self, vllm_config: VllmConfig) -> None:
        self._target_group = parallel_state.get_tp_group()
        wanted = vllm_config.speculative_config.draft_tensor_parallel_size
        self.unsplit = wanted == 1 and self._target_group.world_size > 1

    def scope(self) -> AbstractContextManager[None]:
        """Returns a context in which layers are built and run with the drafter's group."""
        return upstream.tensor_parallel_group(_GroupOfOne()) if self.unsplit else nullcontext()

    def whole(self, layer: nn.Module | None) -> nn.Module | None:
        """Returns an unsplit copy of the target's embedding or LM head. All ranks must call it."""
        if not isinstance(layer, VocabParallelEmbedding):
            return layer
        rows = self._target_group.all_gather(layer.weight.data, dim=0)[: layer.num_embeddings]
        with torch.device(rows.device):
            copy = type(layer)(*rows.shape, params_dtype=rows.dtype, disable_tp=True)
        copy.weight_loader(copy.weight, rows)
        Source(layer).note_in(copy)
        return copy


class _GroupOfOne:
    """Imitates vLLM's `GroupCoordinator` for a tensor-parallel group of one rank.

    Every rank of the world would have to take part in making a real one, but under pipeline
    parallelism only the last stage has a drafter.
    """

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
