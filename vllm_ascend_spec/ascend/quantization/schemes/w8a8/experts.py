"""The routed experts of an MoE layer in W8A8."""

from typing import Any, Protocol

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, FusedMoEMethodBase, RoutedExperts

from vllm_ascend_spec.ascend.layers.experts import Routing
from vllm_ascend_spec.ascend.ops.operators.dynamic_quant import dynamic_quant
from vllm_ascend_spec.ascend.ops.operators.quant_grouped_matmul import (
    pack_int8_experts,
    quant_grouped_matmul,
    scale_type,
)
from vllm_ascend_spec.ascend.ops.operators.static_quant import static_quant
from vllm_ascend_spec.ascend.ops.operators.swiglu import swiglu
from vllm_ascend_spec.ascend.quantization.schemes.base import QuantScheme
from vllm_ascend_spec.ascend.quantization.schemes.w8a8.tensors import Int8Tensors, offset_bias


class Projection(Protocol):
    """One projection of all this rank's experts. It packs the loaded weight as it is built."""

    def __init__(self, weight: Tensor, columns: dict[str, Tensor], dtype: torch.dtype) -> None: ...

    def __call__(self, rows: Tensor, groups: Tensor, /) -> Tensor: ...


class _DynamicProjection:
    """A projection with an input scale for each row.

    `rows` [rows, inputs] are sorted by expert, and `ends` [experts] says where each one's end.
    """

    _bias: Tensor | None = None

    def __init__(self, weight: Tensor, columns: dict[str, Tensor], dtype: torch.dtype) -> None:
        self._scales = columns["weight_scale"].to(weight.device, scale_type(dtype))
        weight.data = pack_int8_experts(weight.data)
        self._weight = weight

    def _quantize(self, rows: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the int8 rows [rows, inputs] and their scales [rows]."""
        return dynamic_quant(rows)

    def __call__(self, rows: Tensor, ends: Tensor) -> Tensor:
        quantized, row_scales = self._quantize(rows, ends)
        return quant_grouped_matmul(
            quantized, self._weight, self._scales, row_scales, self._bias, ends, rows.dtype
        )


class _StaticProjection(_DynamicProjection):
    """The same projection, with a calibrated input scale for each expert.

    `static_quant` takes one scale for each column, not for each row. So the rows are scaled here,
    and the operator only rounds them.
    """

    def __init__(self, weight: Tensor, columns: dict[str, Tensor], dtype: torch.dtype) -> None:
        self._bias = offset_bias(weight.data, columns["input_offset"]).to(weight.device)
        self._input_scales = columns["input_scale"].contiguous().to(weight.device)  # [experts, 1]
        self._input_offsets = columns["input_offset"].contiguous().to(weight.device)
        self._ones = torch.ones(weight.shape[2], dtype=torch.float32, device=weight.device)
        self._zeros = torch.zeros_like(self._ones)
        super().__init__(weight, columns, dtype)

    def _quantize(self, rows: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
        experts_passed = (torch.arange(len(rows), device=rows.device)[:, None] >= ends).sum(dim=1)
        experts = experts_passed.clamp(max=len(ends) - 1)  # Spare rows have no expert.
        scales = self._input_scales.index_select(0, experts)
        steps = rows.float() / scales + self._input_offsets.index_select(0, experts)
        return static_quant(steps, self._ones, self._zeros), scales[:, 0]


class Int8Experts(Routing, FusedMoEMethodBase):
    def __init__(self, moe: FusedMoEConfig, scheme: QuantScheme) -> None:
        super().__init__(moe)
        self._scheme = scheme

    def create_weights(
        self,
        layer: RoutedExperts,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **kwargs: Any,
    ) -> None:
        def load(param: Tensor, values: Tensor, weight_name: str, **place: Any) -> Any:
            # vLLM decides from a tensor's name how to shard it, and knows few of our names.
            name = "weight" if param.dtype == torch.int8 else "weight_scale"
            return kwargs["weight_loader"](param, values, name, **place)

        inner = intermediate_size_per_partition
        self._tensors: dict[str, Int8Tensors] = {}
        for stem, shape, unsplit_outputs in (
            ("w13_", (2 * inner, hidden_size), self.moe.intermediate_size),
            ("w2_", (hidden_size, inner), hidden_size),
        ):
            self._tensors[stem] = Int8Tensors(self._scheme, layer.layer_name, stem)
            self._tensors[stem].create(layer, (num_experts, *shape), unsplit_outputs, load)

    @property
    def projection(self) -> type[Projection]:
        return _StaticProjection if self._scheme.is_static else _DynamicProjection

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        self._gate_up, self._down = (
            self.projection(
                getattr(layer, f"{stem}weight"), tensors.take(layer), layer.params_dtype
            )
            for stem, tensors in self._tensors.items()
        )

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        """Returns None, since only vLLM's own kernels read such a config."""

    def compute(self, layer: RoutedExperts, rows: Tensor, ends: Tensor) -> Tensor:
        return self._down(swiglu(self._gate_up(rows, ends)), ends)
