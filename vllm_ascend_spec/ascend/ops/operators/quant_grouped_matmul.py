"""Multiplies each expert's int8 rows by its int8 weight, and scales the result back to floats."""

from functools import partial

import torch
from torch import Tensor

from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.limits import MAX_INT8_COLUMNS
from vllm_ascend_spec.ascend.ops import forms
from vllm_ascend_spec.ascend.ops.operators.grouped_matmul import (
    BY_ROWS,
    GROUP_CONTRACTS,
    expert_of_rows,
    grouped_matmul,
    sample_counts,
)
from vllm_ascend_spec.ascend.ops.operators.operator import HALVES, Arguments, Contract, Operator
from vllm_ascend_spec.ascend.ops.operators.quant_matmul import INT8_CONTRACT, random_int8
from vllm_ascend_spec.ascend.runtime.emulator.device import cpu_operator, native


def _quant_grouped_matmul(
    x: Tensor,  # [rows, inputs], int8, sorted by expert
    weight: Tensor,  # [experts, outputs, inputs], int8
    scales: Tensor,  # [experts, outputs]
    token_scales: Tensor,  # [rows]
    bias: Tensor | None,  # [experts, outputs], int32
    counts: Tensor,  # [experts]; each expert's number of rows
    dtype: torch.dtype,
) -> Tensor:
    """The bias is added before the scales. Rows after the last expert's are undefined."""
    expert = expert_of_rows(len(x), counts)
    sums = grouped_matmul.formula(x.double(), weight.double(), counts, scales.shape[1])
    sums = sums if bias is None else sums + bias[expert]
    return (sums * scales[expert] * token_scales[:, None]).to(dtype)


def _on_npu(
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    token_scales: Tensor,
    bias: Tensor | None,
    counts: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    modes: Arguments = BY_ROWS | {"output_dtype": dtype}
    modes |= {} if bias is None else {"bias": [bias]}
    return torch.ops.npu.npu_grouped_matmul(
        [x], [weight], scale=[scales], per_token_scale=[token_scales], group_list=counts, **modes
    )[0]


def scale_type(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype that the weight scales must have for a result in `dtype`."""
    return dtype if dtype == torch.bfloat16 else torch.float32


def pack_int8_experts(weight: Tensor) -> Tensor:
    """Returns a weight of [experts, outputs, inputs] in `quant_grouped_matmul`'s layout."""
    if not quant_grouped_matmul.calls_torch_npu:
        return native().pack_int8(weight)
    by_input = weight.mT.contiguous()
    return runtime.current().tiled(by_input) if forms.INT8_EXPERTS.is_at("nz") else by_input


def _sample_inputs(
    dtype: torch.dtype,
    spare: int,
    biased: bool = False,
    rows: int = 13,
    inputs: int = 256,
    outputs: int = 96,
) -> Arguments:
    counts = sample_counts(rows)
    return {
        "x": random_int8(rows + 4 + spare, inputs),
        "weight": random_int8(len(counts), outputs, inputs),
        "scales": ((1 + torch.rand(len(counts), outputs)) / 4096).to(scale_type(dtype)),
        "token_scales": 0.5 + torch.rand(rows + 4 + spare),
        "bias": 999 * random_int8(len(counts), outputs).int() if biased else None,
        "counts": counts,
        "dtype": dtype,
    }


# The product that is fused with SwiGLU has this rule too.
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
        INT8_CONTRACT,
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
                c.scales.shape[:-1] == c.counts.shape and c.scales.shape[-1] <= MAX_INT8_COLUMNS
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
