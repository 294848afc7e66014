"""Gives an MTP layer its part of the weights that are reloaded into its target."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from vllm_ascend_spec.ascend.checkpoint.loading import Stream, unaccounted_load
from vllm_ascend_spec.speculation.methods.borrowed import source_of
from vllm_ascend_spec.speculation.methods.drafter import Drafter


class MtpUpdate:
    """The MTP layer's side of one update."""

    def __init__(self, drafter: Drafter, target: nn.Module, prefix: str) -> None:
        self._drafter = drafter
        self._model: Any = drafter.model
        self._prefix = prefix
        tables = [
            each for each in self._model.modules() if isinstance(each, VocabParallelEmbedding)
        ]
        own = [each for each in tables if not source_of(each, target)]
        self._takes_head = any(isinstance(each, ParallelLMHead) for each in own)
        self._takes_embedding = any(not isinstance(each, ParallelLMHead) for each in own)
        self._has_its_embedding = False  # The update has brought one that is the layer's own.
        self.has_begun = False

    def load(self, name: str, tensor: Tensor) -> None:
        """Loads a tensor, unless it is not the layer's or the layer uses the target's instead.

        A checkpoint's copy of a shared embedding or head must not overwrite the target's.
        """
        is_own = name.startswith(self._prefix)
        if self._model.is_unused_checkpoint_weight(name):
            return
        if name.endswith("head.weight") and not self._takes_head:
            return
        if name.endswith("embed_tokens.weight"):
            if not self._takes_embedding or (self._has_its_embedding and not is_own):
                return
            self._has_its_embedding = is_own
        self.has_begun |= is_own
        with self._drafter.parallelism.scope():
            unaccounted_load(self._model)([(name, tensor)])

    def passing(self, stream: Stream) -> Iterator[tuple[str, Tensor]]:
        """Loads the layer's part of a stream, and yields the target's."""
        for name, tensor in stream:
            self.load(name, tensor)
            if not name.startswith(self._prefix):
                yield name, tensor
