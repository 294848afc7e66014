"""Does an int8 expert's first product, its SwiGLU and the next quantization in one call.

The product stays in float32, where separate operators would round it to 16 bits.
"""

from functools import partial

import torch
from torch import Tensor

from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.ops.operators.dynamic_quant import dynamic_quant
from vllm_ascend_spec.ascend.ops.operators.grouped_matmul import (
    COUNTS,
    GROUP_CONTRACTS,
    grouped_matmul,
)
from vllm_ascend_spec.ascend.ops.operators.operator import Arguments, Contract, Operator
from vllm_ascend_spec.ascend.ops.operators.quant_grouped_matmul import (
    TOKEN_SCALES_CONTRACT,
    quant_grouped_matmul,
)
from vllm_ascend_spec.ascend.ops.operators.quant_matmul import INT8_CONTRACT
from vllm_ascend_spec.ascend.ops.operators.swiglu import swiglu
from vllm_ascend_spec.ascend.runtime.emulator.device import native

_MAX_OUTPUTS = 10_240
_TILE_INPUTS, _TILE_OUTPUTS = 16, 32  # of an int8 weight in the NZ format


def _quant_grouped_swiglu(
    x: Tensor,  # [rows, inputs], int8, sorted by expert
    weight: Tensor,  # [experts, outputs, inputs], int8; the gate's outputs come first
    scales: Tensor,  # [experts, outputs], float32
    token_scales: Tensor,  # [rows]
    counts: Tensor,  # [experts]; each expert's number of rows
) -> tuple[Tensor, Tensor]:
    """Returns int8 [rows, outputs / 2] and their scales. Spare rows are undefined."""
    arguments = x, weight, scales, token_scales, None, counts, torch.float32
    return dynamic_quant.formula(swiglu.formula(quant_grouped_matmul.formula(*arguments)))


def _on_npu(
    x: Tensor, weight: Tensor, scales: Tensor, token_scales: Tensor, counts: Tensor
) -> tuple[Tensor, Tensor]:
    return torch.ops.npu.npu_grouped_matmul_swiglu_quant_v2(
        x, [weight], [scales], token_scales, counts, group_list_type=COUNTS
    )


def _on_cpu(
    x: Tensor, weight: Tensor, scales: Tensor, token_scales: Tensor, counts: Tensor
) -> tuple[Tensor, Tensor]:
    arguments = x, weight, scales, token_scales, None, counts, torch.float32
    product = native().quant_grouped_matmul.default(*arguments)
    return native().dynamic_quant.default(native().swiglu.default(product))


def takes_sizes(inputs: int, outputs: int) -> bool:
    return not (inputs % _TILE_INPUTS or outputs % _TILE_OUTPUTS) and outputs <= _MAX_OUTPUTS


def pack_gate_and_up(weight: Tensor) -> Tensor:
    """Returns a weight of [experts, outputs, inputs] in this operator's layout, which is NZ."""
    if not quant_grouped_swiglu.calls_torch_npu:
        return native().pack_int8(weight)
    return runtime.current().tiled(weight.mT.contiguous())


def _sample_inputs(dtype: torch.dtype, case: str, **sizes: int) -> Arguments:
    """Ignores `dtype`, because the operator has no tensor of the model's type."""
    call = quant_grouped_matmul.sample_inputs[case](torch.float32, **sizes)
    return {name: value for name, value in call.items() if name not in ("bias", "dtype")}


quant_grouped_swiglu: Operator = Operator(
    _quant_grouped_swiglu,
    on_npu=_on_npu,
    on_cpu=_on_cpu,
    packs={"weight": pack_gate_and_up},
    sample_inputs={case: partial(_sample_inputs, case=case) for case in ("", "spare rows")},
    defined=grouped_matmul.defined,
    rounds_inexact_values=True,
    page="npu_grouped_matmul_swiglu_quant_v2",
    contracts=[
        INT8_CONTRACT,
        *GROUP_CONTRACTS,
        TOKEN_SCALES_CONTRACT,
        Contract(
            f"the weight is whole tiles of {_TILE_INPUTS} inputs by {_TILE_OUTPUTS} outputs, with "
            f"at most {_MAX_OUTPUTS:,} outputs",
            holds=lambda c: takes_sizes(c.x.shape[1], c.scales.shape[1]),
            broken_by=lambda c: {"scales": c.scales[:, 2:]},
            section="constraints",
        ),
    ],
)
