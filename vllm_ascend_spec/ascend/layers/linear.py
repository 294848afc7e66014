"""Makes unquantized linear layers, embeddings and output heads use our matrix product."""

from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from vllm_ascend_spec import upstream
from vllm_ascend_spec.ascend.layers.packing import claim_for_packing, in_place_of
from vllm_ascend_spec.ascend.ops.operators.linear import linear, pack_weight


class _LinearMethod(UnquantizedLinearMethod):
    """The method of a linear layer. It replaces the layer's weight with a packed one."""

    def __init__(self, layer: LinearBase) -> None:
        self._output_size = len(layer.weight)
        self.process_weights_after_loading(layer)

    def process_weights_after_loading(self, layer: LinearBase) -> None:
        if claim_for_packing(layer.weight):
            layer.weight.data = pack_weight(layer.weight.data)

    def apply(self, layer: LinearBase, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(x, layer.weight, self._output_size, bias)


class _EmbeddingMethod(UnquantizedEmbeddingMethod):
    """The method of an embedding or an output head."""

    def __init__(self, layer: VocabParallelEmbedding) -> None:
        self._packed: Tensor | None = None
        self.process_weights_after_loading(layer)

    def process_weights_after_loading(self, layer: VocabParallelEmbedding) -> None:
        # The layer's own weight stays unpacked, since an embedding may share it.
        if isinstance(layer, ParallelLMHead) and not layer.weight.is_meta:
            self._packed = in_place_of(self._packed, pack_weight(layer.weight.data))

    def apply(self, layer: ParallelLMHead, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(x, self._packed, layer.weight.shape[0], bias)

    def embedding(self, layer: VocabParallelEmbedding, input_: Tensor) -> Tensor:
        # A missing draft token is -1. Its row runs with the rest, and verification ignores it.
        return super().embedding(layer, input_.clamp(min=0))


def install_linear_methods(model: nn.Module) -> None:
    """Gives our methods to the model's unquantized layers. The weights must already be loaded."""
    upstream.replace_unquantized_methods(model, _LinearMethod, _EmbeddingMethod)
