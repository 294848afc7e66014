"""Patches the layers of a loaded model."""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn
    from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase
    from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding


def replace_unquantized_methods(
    model: "nn.Module",
    linear_method: Callable[["LinearBase"], "LinearMethodBase"],
    embedding_method: Callable[["VocabParallelEmbedding"], "QuantizeMethodBase"],
) -> None:
    """Gives each unquantized linear layer, embedding and output head the method built for it.

    Without a quantization config, vLLM hard-codes these two methods. Unlike that of the experts,
    they are in no registry. The layers are, but each of their many subclasses under its own name.
    """
    from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
    from vllm.model_executor.layers.vocab_parallel_embedding import (
        UnquantizedEmbeddingMethod,
        VocabParallelEmbedding,
    )

    for layer in model.modules():
        if isinstance(layer, LinearBase):
            # vLLM keeps a convolution's weight in such a layer too.
            if type(layer.quant_method) is UnquantizedLinearMethod and layer.weight.dim() == 2:
                layer.quant_method = linear_method(layer)
        elif (
            isinstance(layer, VocabParallelEmbedding)
            and type(layer.quant_method) is UnquantizedEmbeddingMethod
        ):
            layer.quant_method = embedding_method(layer)
