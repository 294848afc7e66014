"""Does what `sort_by_expert` does, and quantizes each row as `dynamic_quant` does."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_spec.ascend.ops.operators.dynamic_quant import dynamic_quant
from vllm_ascend_spec.ascend.ops.operators.operator import Arguments, Operator
from vllm_ascend_spec.ascend.ops.operators.sort_by_expert import init_routing, sort_by_expert
from vllm_ascend_spec.ascend.runtime.emulator.device import native

_DYNAMIC_INT8 = 1  # torch_npu's `quant_mode`


def _quant_sort_by_expert(
    x: Tensor, ids: Tensor, experts: int, first: int, end: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the int8 rows, the places, the counts, and the rows' scales."""
    rows, places, counts = sort_by_expert.formula(x, ids, experts, first, end)
    quantized, scales = dynamic_quant.formula(rows)
    return quantized, places, counts, scales


def _on_cpu(*arguments: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rows, places, counts = native().sort_by_expert.default(*arguments)
    quantized, scales = native().dynamic_quant.default(rows)
    return quantized, places, counts, scales


def _sample_inputs(
    unquantized: Callable[..., Arguments], dtype: torch.dtype, tokens: int = 5, size: int = 576
) -> Arguments:
    exact = dynamic_quant.sample_inputs[""](dtype, rows=tokens, size=size)
    return unquantized(dtype, tokens=tokens, size=size) | exact


def _defined(call: SimpleNamespace, results: list[Tensor]) -> list[Tensor]:
    rows, places, counts, scales = results
    return [rows[: counts.sum()], places, counts, scales[: counts.sum()]]


quant_sort_by_expert = Operator(
    _quant_sort_by_expert,
    on_npu=partial(init_routing, quant_mode=_DYNAMIC_INT8),
    on_cpu=_on_cpu,
    sample_inputs={
        name: partial(_sample_inputs, sample)
        for name, sample in sort_by_expert.sample_inputs.items()
    },
    defined=_defined,
    page=sort_by_expert.page,
    contracts=sort_by_expert.contracts,
)
