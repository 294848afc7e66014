"""The routed experts of an MoE layer in W8A8."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import FusedMoEConfig, FusedMoEMethodBase, RoutedExperts

from vllm_ascend_spec.ascend.layers.experts import Choices, Routing
from vllm_ascend_spec.ascend.ops import forms, workspace
from vllm_ascend_spec.ascend.ops.operators.dynamic_quant import dynamic_quant
from vllm_ascend_spec.ascend.ops.operators.grouped_matmul import expert_of_rows
from vllm_ascend_spec.ascend.ops.operators.quant_grouped_matmul import (
    pack_int8_experts,
    quant_grouped_matmul,
    scale_type,
)
from vllm_ascend_spec.ascend.ops.operators.quant_grouped_swiglu import (
    pack_gate_and_up,
    quant_grouped_swiglu,
    takes_sizes,
)
from vllm_ascend_spec.ascend.ops.operators.quant_sort_by_expert import quant_sort_by_expert
from vllm_ascend_spec.ascend.ops.operators.sort_by_expert import sort_by_expert
from vllm_ascend_spec.ascend.ops.operators.static_quant import static_quant
from vllm_ascend_spec.ascend.ops.operators.swiglu import swiglu
from vllm_ascend_spec.ascend.quantization.schemes.base import QuantScheme
from vllm_ascend_spec.ascend.quantization.schemes.w8a8.tensors import Int8Tensors, offset_bias

Columns = dict[str, Tensor]  # the tensors beside a weight, as `Int8Tensors.take` gives them


class Projection(ABC):
    """One projection of all this rank's experts. It packs the loaded weight as it is built."""

    @abstractmethod
    def __init__(self, weight: Tensor, columns: Columns, dtype: torch.dtype) -> None: ...

    @abstractmethod
    def __call__(self, rows: Tensor, row_scales: Tensor, counts: Tensor) -> Tensor:
        """`rows` [rows, inputs] are int8 and sorted by expert. Returns them in `dtype`."""

    def activated(self, rows: Tensor, row_scales: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the SwiGLU of the projected rows in int8, and its scales."""
        return dynamic_quant(swiglu(self(rows, row_scales, counts)))


class Int8Projection(Projection):
    _bias: Tensor | None = None

    def __init__(self, weight: Tensor, columns: Columns, dtype: torch.dtype) -> None:
        self._scales = columns["weight_scale"].to(weight.device, scale_type(dtype))
        self._dtype = dtype
        weight.data = pack_int8_experts(weight.data)
        self._weight = weight

    def __call__(self, rows: Tensor, row_scales: Tensor, counts: Tensor) -> Tensor:
        return quant_grouped_matmul(
            rows, self._weight, self._scales, row_scales, self._bias, counts, self._dtype
        )


class _FusedGateUp:
    """Stands in for the first `Int8Projection`, and is `activated` in one call."""

    def __init__(self, weight: Tensor, columns: Columns) -> None:
        self._scales = columns["weight_scale"].to(weight.device, torch.float32)
        weight.data = pack_gate_and_up(weight.data)
        self._weight = weight

    def activated(self, rows: Tensor, row_scales: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        return quant_grouped_swiglu(rows, self._weight, self._scales, row_scales, counts)


def int8_gate_up(weight: Tensor, columns: Columns, dtype: torch.dtype) -> Projection | _FusedGateUp:
    """Builds the first projection of dynamic experts, in the form that start-up has chosen."""
    _, outputs, inputs = weight.shape
    if forms.EXPERT_ACTIVATION.is_at("fused") and takes_sizes(inputs, outputs):
        return _FusedGateUp(weight, columns)
    return Int8Projection(weight, columns, dtype)


class _StaticProjection(Int8Projection):
    """A projection with a calibrated input scale for each expert.

    `static_quant` takes one scale for each column, not for each row. So the rows are scaled here,
    and the operator only rounds them.
    """

    def __init__(self, weight: Tensor, columns: Columns, dtype: torch.dtype) -> None:
        self._bias = offset_bias(weight.data, columns["input_offset"]).to(weight.device)
        self._input_scales = columns["input_scale"].contiguous().to(weight.device)  # [experts, 1]
        self._input_offsets = columns["input_offset"].contiguous().to(weight.device)
        self._ones = torch.ones(weight.shape[2], dtype=torch.float32, device=weight.device)
        self._zeros = torch.zeros_like(self._ones)
        super().__init__(weight, columns, dtype)

    def of_floats(self, rows: Tensor, experts: Tensor, counts: Tensor) -> Tensor:
        """Quantizes and projects `rows`. `experts` [rows] has each one's expert."""
        scales = self._input_scales.index_select(0, experts)
        offsets = self._input_offsets.index_select(0, experts)
        # The rows are scaled in float32, and so in parts, whose memory is bounded.
        parts = [
            static_quant(rows[part].float() / scales[part] + offsets[part], self._ones, self._zeros)
            for part in workspace.parts(*rows.shape)
        ]
        return self(parts[0] if len(parts) == 1 else torch.cat(parts), scales[:, 0], counts)


class Int8Experts(Routing, FusedMoEMethodBase):
    """Experts whose inputs have a scale for each row."""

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

    def loaded(self, layer: RoutedExperts, stem: str) -> tuple[Tensor, Columns, torch.dtype]:
        """Returns the arguments of the projection whose tensors' names start with `stem`."""
        return getattr(layer, f"{stem}weight"), self._tensors[stem].take(layer), layer.params_dtype

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        self._gate_up = int8_gate_up(*self.loaded(layer, "w13_"))
        self._down: Projection = Int8Projection(*self.loaded(layer, "w2_"))

    def get_fused_moe_quant_config(self, layer: RoutedExperts) -> None:
        """Returns None, since only vLLM's own kernels read such a config."""

    def compute(self, layer: RoutedExperts, x: Tensor, choices: Choices) -> tuple[Tensor, Tensor]:
        rows, places, counts, row_scales = quant_sort_by_expert(x, *choices)
        return self._down(*self._gate_up.activated(rows, row_scales, counts), counts), places


class StaticExperts(Int8Experts):
    """Experts whose inputs have calibrated scales."""

    def process_weights_after_loading(self, layer: RoutedExperts) -> None:
        self._projections = [_StaticProjection(*self.loaded(layer, stem)) for stem in self._tensors]

    def compute(self, layer: RoutedExperts, x: Tensor, choices: Choices) -> tuple[Tensor, Tensor]:
        gate_up, down = self._projections
        rows, places, counts = sort_by_expert(x, *choices)
        experts = expert_of_rows(len(rows), counts)
        inner = swiglu(gate_up.of_floats(rows, experts, counts))
        return down.of_floats(inner, experts, counts), places
