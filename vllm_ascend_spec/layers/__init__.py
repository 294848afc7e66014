"""Routes a model's layers through the device's operators."""

from functools import cache
from typing import Any

from torch import Tensor, nn
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers import rotary_embedding as rotary
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from vllm_ascend_spec import device

# These differ only in the table that they compute.
_ROTARY_CLASSES = (
    rotary.RotaryEmbedding,
    rotary.Llama3RotaryEmbedding,
    rotary.YaRNScalingRotaryEmbedding,
    rotary.LinearScalingRotaryEmbedding,
    rotary.DynamicNTKScalingRotaryEmbedding,
)


def _rms_norm(self: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    if residual is None:
        return device.operators().rms_norm(x, self.weight, self.variance_epsilon)
    return device.operators().add_rms_norm(x, residual, self.weight, self.variance_epsilon)


def _swiglu(self: Any, x: Tensor) -> Tensor:
    return device.operators().swiglu(x)


def _rotate(self: Any, positions: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    table, interleaved = self._match_cos_sin_cache_dtype(query), not self.is_neox_style
    return device.operators().rotary(positions, query, key, table, self.head_size, interleaved)


@cache
def register_custom_ops() -> None:
    forwards = {RMSNorm: _rms_norm, SiluAndMul: _swiglu} | dict.fromkeys(_ROTARY_CLASSES, _rotate)
    for base, forward in forwards.items():
        subclass = type(f"Ascend{base.__name__}", (base,), {"forward_oot": forward})
        CustomOp.register_oot(subclass, name=base.__name__)


class _Linear(UnquantizedLinearMethod):
    def __init__(self, layer: LinearBase) -> None:
        self._linear, self._outputs = device.operators().linear, len(layer.weight)
        layer.weight.data = device.operators().pack_weight(layer.weight.data)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._linear(x, layer.weight, self._outputs, bias)


class _Vocabulary(UnquantizedEmbeddingMethod):
    def __init__(self, layer: VocabParallelEmbedding) -> None:
        # A packed copy, since an embedding may share the weight.
        if isinstance(layer, ParallelLMHead):
            self._packed = device.operators().pack_weight(layer.weight.data)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return device.operators().linear(x, self._packed, layer.weight.shape[0], bias)

    def embedding(self, layer: Any, input_: Tensor) -> Tensor:
        # A missing draft is -1. Its row runs with the rest, and verification ignores it.
        return super().embedding(layer, input_.clamp(min=0))


def route_matrix_products(model: nn.Module) -> None:
    """Call once the weights are loaded."""
    for layer in model.modules():
        method = type(getattr(layer, "quant_method", None))
        if isinstance(layer, LinearBase) and method is UnquantizedLinearMethod:
            layer.quant_method = _Linear(layer)
        elif isinstance(layer, VocabParallelEmbedding) and method is UnquantizedEmbeddingMethod:
            layer.quant_method = _Vocabulary(layer)
