"""The routed experts of an MoE layer in W4A8. They load and route as W8A8's do."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import RoutedExperts

from vllm_ascend_spec.ascend.limits import INT4S_IN_A_WORD, MAX_INT4_INPUTS
from vllm_ascend_spec.ascend.ops.operators.int4_grouped_matmul import (
    int4_grouped_matmul,
    pack_int4_experts,
    scales_and_bias,
)
from vllm_ascend_spec.ascend.quantization.schemes.w8a8.experts import (
    Columns,
    Int8Experts,
    Projection,
)


class _Int4Projection(Projection):
    def __init__(self, weight: Tensor, columns: Columns, dtype: torch.dtype) -> None:
        words = weight.data.mT.contiguous().view(torch.int32)
        self._scales, self._bias = scales_and_bias(words, columns["weight_scale"])
        self._dtype = dtype
        self._weight = pack_int4_experts(words)
        # Giving the parameter other data could lose the packed weight's tiled format.
        weight.data = weight.new_empty(len(weight), 0, 0)

    def __call__(self, rows: Tensor, row_scales: Tensor, counts: Tensor) -> Tensor:
        return int4_grouped_matmul(
            rows, self._weight, self._scales, self._bias, row_scales, counts, self._dtype
        )


class Int4Experts(Int8Experts):
    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        self._gate_up = _Int4Projection(*self.loaded(layer, "w13_"))
        self._down = _Int4Projection(*self.loaded(layer, "w2_"))

    def create_weights(
        self,
        layer: RoutedExperts,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **kwargs: Any,
    ) -> None:
        sizes = hidden_size, intermediate_size_per_partition
        if any(size % INT4S_IN_A_WORD or size > MAX_INT4_INPUTS for size in sizes):
            raise ValueError(
                f"The experts of {layer.layer_name} are {sizes[0]:,} by {sizes[1]:,} on a rank, "
                f"but Ascend's W4A8 takes multiples of {INT4S_IN_A_WORD}, up to "
                f"{MAX_INT4_INPUTS:,}. Pass --enable-expert-parallel, or change "
                "--tensor-parallel-size."
            )
        super().create_weights(layer, num_experts, *sizes, params_dtype, **kwargs)
