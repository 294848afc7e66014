"""Multiplies each expert's int8 rows by its int8 weight, and scales the result back to floats."""

from functools import partial

import torch
from torch import Tensor

from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.limits import MAX_INT8_COLUMNS
from vllm_ascend_spec.ascend.ops.operators.grouped_matmul import GROUP_CONTRACTS, grouped_matmul
from vllm_ascend_spec.ascend.ops.operators.operator import HALVES, Arguments, Contract, Operator
from vllm_ascend_spec.ascend.ops.operators.quant_matmul import random_int8
from vllm_ascend_spec.ascend.runtime.emulator.device import cpu_operator, native


def _quant_grouped_matmul(
    x: Tensor,  # [rows, inputs], int8, sorted by expert
    weight: Tensor,  # [experts, outputs, inputs], int8
    scales: Tensor,  # [experts, outputs]
    token_scales: Tensor,  # [rows]
    bias: Tensor | None,  # [experts, outputs], int32
    ends: Tensor,  # [experts]; where each expert's rows end
    dtype: torch.dtype,
) -> Tensor:
    """The bias is added before the scales. Rows after the last end are undefined."""
    expert = (torch.arange(len(x), device=x.device)[:, None] >= ends[:-1]).sum(dim=1)
    sums = grouped_matmul.formula(x.double(), weight.double(), ends, scales.shape[1])
    sums = sums if bias is None else sums + bias[expert]
    return (sums * scales[expert] * token_scales[:, None]).to(dtype)


def _on_npu(
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    token_scales: Tensor,
    bias: Tensor | None,
    ends: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    modes = {"split_item": 2, "group_type": 0, "output_dtype": dtype}
    modes |= {} if bias is None else {"bias": [bias]}
    return torch.ops.npu.npu_grouped_matmul(
        [x], [weight.mT], scale=[scales], per_token_scale=[token_scales], group_list=ends, **modes
    )[0]


def scale_type(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype that the weight scales must have for a result in `dtype`."""
    return dtype if dtype == torch.bfloat16 else torch.float32


def pack_int8_experts(weight: Tensor) -> Tensor:
    """Returns a weight of [experts, outputs, inputs] in `quant_grouped_matmul`'s layout."""
    if runtime.current().name == "host" and not quant_grouped_matmul.calls_torch_npu:
        return native().pack_int8(weight)
    return weight.mT.contiguous().mT


def _sample_inputs(
    dtype: torch.dtype,
    spare: int,
    biased: bool = False,
    rows: int = 13,
    inputs: int = 256,
    outputs: int = 96,
) -> Arguments:
    ends = torch.tensor([0, 1, 1, rows + 1, rows + 4, rows + 4])  # some experts have no rows
    return {
        "x": random_int8(rows + 4 + spare, inputs),
        "weight": random_int8(len(ends), outputs, inputs),
        "scales": ((1 + torch.rand(len(ends), outputs)) / 4096).to(scale_type(dtype)),
        "token_scales": 0.5 + torch.rand(rows + 4 + spare),
        "bias": 999 * random_int8(len(ends), outputs).int() if biased else None,
        "ends": ends,
        "dtype": dtype,
    }


# The product with int4 weights has this rule too.
TOKEN_SCALES_CONTRACT = Contract(
    "the token scales are float32, one a row",
    holds=lambda c: (c.token_scales.dtype, *c.token_scales.shape) == (torch.float32, len(c.x)),
    broken_by=lambda c: {"token_scales": c.token_scales[1:]},
)

quant_grouped_matmul: Operator = Operator(
    _quant_grouped_matmul,
    on_npu=_on_npu,
    on_cpu=cpu_operator("quant_grouped_matmul"),
    packs={"weight": pack_int8_experts},
    sample_inputs={
        "": partial(_sample_inputs, spare=0),
        "spare rows": partial(_sample_inputs, spare=7),
        "bias": partial(_sample_inputs, spare=0, biased=True),
    },
    defined=grouped_matmul.defined,
    page="npu_grouped_matmul",
    contracts=[
        Contract(
            "x and the weight are int8, and the ends int64",
            holds=lambda c: (
                c.x.dtype == c.weight.dtype == torch.int8 and c.ends.dtype == torch.int64
            ),
            broken_by=lambda c: {"x": c.x.short()},
        ),
        Contract(
            "the result is bfloat16 with bfloat16 scales, or float16 with float32 scales",
            holds=lambda c: (
                (c.dtype in HALVES or c.x.is_cpu) and c.scales.dtype == scale_type(c.dtype)
            ),
            broken_by=lambda c: {"scales": c.scales.float()},
            section="constraints",
        ),
        *GROUP_CONTRACTS,
        Contract(
            f"each expert has a row of at most {MAX_INT8_COLUMNS:,} scales",
            holds=lambda c: (
                c.scales.shape[:-1] == c.ends.shape and c.scales.shape[-1] <= MAX_INT8_COLUMNS
            ),
            broken_by=lambda c: {"scales": c.scales[1:]},
        ),
        TOKEN_SCALES_CONTRACT,
        Contract(
            "the bias is int32, with a row for each expert",
            holds=lambda c: (
                c.bias is None or (c.bias.dtype, c.bias.shape) == (torch.int32, c.scales.shape)
            ),
            broken_by=lambda c: {"bias": c.scales},
            section="constraints",
        ),
    ],
)
