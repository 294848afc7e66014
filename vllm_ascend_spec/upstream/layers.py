"""Patches the layers of a loaded model."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from vllm_ascend_spec.upstream.attributes import temporarily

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


def indexers_built_as(indexer: "type[nn.Module]") -> AbstractContextManager[None]:
    """Has vLLM's sparse attention build this class as its indexer, until the block ends.

    vLLM's `Indexer` is in no registry. It cannot be replaced afterwards either, since it registers
    an FP8 cache as it is built.
    """
    from vllm.model_executor.models import deepseek_v2

    return temporarily(deepseek_v2, Indexer=indexer)
