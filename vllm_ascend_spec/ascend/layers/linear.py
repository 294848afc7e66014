"""Linear layers, embeddings and output heads."""

from typing import Any

from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from vllm_ascend_spec.ascend.ops.operators.linear import linear, pack_weight


class _Linear(UnquantizedLinearMethod):
    def __init__(self, layer: LinearBase) -> None:
        self._outputs = len(layer.weight)
        layer.weight.data = pack_weight(layer.weight.data)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(x, layer.weight, self._outputs, bias)


class _Vocabulary(UnquantizedEmbeddingMethod):
    def __init__(self, layer: VocabParallelEmbedding) -> None:
        # A packed copy, since an embedding may share the weight.
        if isinstance(layer, ParallelLMHead):
            self._packed = pack_weight(layer.weight.data)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(x, self._packed, layer.weight.shape[0], bias)

    def embedding(self, layer: Any, input_: Tensor) -> Tensor:
        # A missing draft is -1. Its row runs with the rest, and verification ignores it.
        return super().embedding(layer, input_.clamp(min=0))


def route_matrix_products(model: nn.Module) -> None:
    """Call once the weights are loaded."""
    for layer in model.modules():
        method = type(getattr(layer, "quant_method", None))
        if isinstance(layer, LinearBase) and method is UnquantizedLinearMethod:
            if layer.weight.dim() == 2:  # vLLM keeps a convolution's taps in such a layer too
                layer.quant_method = _Linear(layer)
        elif isinstance(layer, VocabParallelEmbedding) and method is UnquantizedEmbeddingMethod:
            layer.quant_method = _Vocabulary(layer)
