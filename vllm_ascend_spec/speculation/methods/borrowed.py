"""A drafter's own copies of its target's embedding and LM head, which follow a reload."""

from typing import NamedTuple

from torch import Tensor, nn
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

_SOURCE = "copied_from"


class Source(NamedTuple):
    """Where a copy's values are. As a tuple, it keeps the layer out of the copy's submodules."""

    layer: VocabParallelEmbedding
    rows: Tensor | None = None  # None means all of them.

    def read(self) -> Tensor:
        """Returns the unsharded rows. All ranks of the layer's group must call it."""
        weight = self.layer.weight.data
        if self.rows is not None:
            return VocabParallelEmbedding.forward(self.layer, self.rows.to(weight.device))
        return tensor_model_parallel_all_gather(weight, dim=0)[: self.layer.num_embeddings]

    def note_in(self, copy: nn.Module) -> None:
        setattr(copy, _SOURCE, self)


def source_of(layer: nn.Module, target: nn.Module) -> Source | None:
    """Returns the target's values that a drafter's layer has, or None if it has its own."""
    if any(layer is each for each in target.modules()):
        return Source(layer)
    return getattr(layer, _SOURCE, None)


def copy_again(drafter: nn.Module) -> None:
    """Writes the target's present values into each of the drafter's copies."""
    for layer in drafter.modules():
        if source := getattr(layer, _SOURCE, None):
            VocabParallelEmbedding.weight_loader(layer, layer.weight, source.read())
