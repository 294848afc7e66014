"""Linear layers in W8A8: one operator quantizes the input, and another multiplies."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, RowParallelLinear

from vllm_ascend_spec.ascend.ops.operators.dynamic_quant import dynamic_quant
from vllm_ascend_spec.ascend.ops.operators.quant_matmul import (
    encode_scales,
    pack_int8,
    quant_matmul,
)
from vllm_ascend_spec.ascend.ops.operators.static_quant import static_quant
from vllm_ascend_spec.ascend.quantization.schemes.base import QuantScheme
from vllm_ascend_spec.ascend.quantization.schemes.w8a8.tensors import Int8Tensors, offset_bias


class _Int8Linear(LinearMethodBase):
    def __init__(self, scheme: QuantScheme) -> None:
        self._scheme = scheme

    def create_weights(
        self,
        layer: LinearBase,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        *args: Any,
        **kwargs: Any,
    ) -> None:
        shape = (sum(output_partition_sizes), input_size_per_partition)
        self._tensors = Int8Tensors(self._scheme, layer.prefix)
        self._tensors.create(layer, shape, layer.output_size, kwargs["weight_loader"])


class DynamicLinear(_Int8Linear):
    """Gives each token its own input scale, so draft tokens change no other token's result."""

    def process_weights_after_loading(self, layer: LinearBase) -> None:
        self._scales = self._tensors.take(layer)["weight_scale"].to(layer.weight.device)
        layer.weight.data = pack_int8(layer.weight.data)
        if layer.bias is not None:
            layer.bias.data = layer.bias.data.float()

    def apply(self, layer: LinearBase, x: Tensor, bias: Tensor | None = None) -> Tensor:
        quantized, token_scales = dynamic_quant(x)
        return quant_matmul(quantized, layer.weight, self._scales, token_scales, bias, x.dtype)


class StaticLinear(_Int8Linear):
    """Quantizes all inputs with one calibrated scale and offset."""

    def process_weights_after_loading(self, layer: LinearBase) -> None:
        columns = self._tensors.take(layer)
        weight = layer.weight.data
        dtype = layer.params_dtype
        # The operator takes the factor in the input's type, which rounds it. So the output scales
        # are derived from the rounded factor.
        factor = (1 / columns["input_scale"]).clamp(max=torch.finfo(dtype).max).to(dtype)
        scales = columns["weight_scale"] / factor
        if dtype == torch.float16:
            scales = encode_scales(scales)
        self._scales = scales.to(weight.device)
        self._factors, self._offsets = (
            each.repeat(weight.shape[1]).to(weight.device, dtype)
            for each in (factor, columns["input_offset"])
        )
        # ModelSlim's quant_bias includes the layer's own bias. It applies to the sum over all
        # ranks, so only the first rank of a row-parallel layer adds it.
        self._has_whole_bias = "quant_bias" in columns
        if self._has_whole_bias:
            adds_bias = not isinstance(layer, RowParallelLinear) or layer.tp_rank == 0
            bias = columns["quant_bias"].int() * adds_bias
        else:
            bias = offset_bias(weight, columns["input_offset"])
        self._bias = bias.to(weight.device)
        layer.weight.data = pack_int8(weight)

    def apply(self, layer: LinearBase, x: Tensor, bias: Tensor | None = None) -> Tensor:
        quantized = static_quant(x, self._factors, self._offsets)
        result = quant_matmul(quantized, layer.weight, self._scales, None, self._bias, x.dtype)
        return result if bias is None or self._has_whole_bias else result + bias
