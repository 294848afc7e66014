"""Multiplies int8 rows by a packed int8 weight, and scales the result back to floats."""

from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor

from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.limits import MAX_INT8_COLUMNS
from vllm_ascend_spec.ascend.ops import forms
from vllm_ascend_spec.ascend.ops.operators.operator import HALVES, Arguments, Contract, Operator
from vllm_ascend_spec.ascend.runtime.emulator.device import cpu_operator, native

# An int64 scale holds the top 19 bits of a float32 and a marker bit (npu_trans_quant_param's page).
_SCALE_BITS = 0xFFFFE000
_SCALE_MARK = 1 << 46

# The grouped int8 products have this rule too.
INT8_CONTRACT = Contract(
    "x and the weight are int8",
    holds=lambda c: c.x.dtype == c.weight.dtype == torch.int8,
    broken_by=lambda c: {"x": c.x.short()},
)


def encode_scales(scales: Tensor) -> Tensor:
    """Returns float32 scales in the NPU's int64 format, rounded to the nearest.

    Given floats, torch_npu would truncate them instead, with an extra launch in every call.
    """
    bits = scales.cpu().view(torch.int32).long() + 0x1000
    return (bits & _SCALE_BITS | _SCALE_MARK).to(scales.device)


def decode_scales(encoded: Tensor) -> Tensor:
    """Returns the float32 scales that an NPU reads from its int64 format."""
    return (encoded & _SCALE_BITS).int().view(torch.float32)


def _quant_matmul(
    x: Tensor,  # [rows, inputs], int8
    weight: Tensor,  # [outputs, inputs], int8
    scales: Tensor,  # [outputs]; float32, or int64 from `encode_scales`
    token_scales: Tensor | None,  # [rows]
    bias: Tensor | None,  # [outputs]
    dtype: torch.dtype,
) -> Tensor:
    """An int32 bias is added before the scales, and a float32 one after them."""
    if scales.dtype == torch.int64:
        scales = decode_scales(scales)
    sums = x.double() @ weight.double().T
    if bias is not None and bias.dtype == torch.int32:
        sums = sums + bias
        bias = None
    result = sums.float() * scales * (1 if token_scales is None else token_scales[:, None])
    return (result if bias is None else result + bias).to(dtype)


def _on_npu(
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    token_scales: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    return torch.ops.npu.npu_quant_matmul(
        x, weight, scales, pertoken_scale=token_scales, bias=bias, output_dtype=dtype
    )


def pack_int8(weight: Tensor) -> Tensor:
    """Returns a weight of [outputs, inputs] in the layout that `quant_matmul` takes."""
    if not quant_matmul.calls_torch_npu:
        return native().pack_int8(weight[None])
    by_input = weight.T.contiguous()
    # The operator's NZ kernel takes no weight with only one input or one output.
    is_tiled = forms.INT8_WEIGHTS.is_at("nz") and min(weight.shape) > 1
    return runtime.current().tiled(by_input) if is_tiled else by_input


def random_int8(*shape: int) -> Tensor:
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def _sample_inputs(
    dtype: torch.dtype, dynamic: bool, rows: int = 5, inputs: int = 576, outputs: int = 200
) -> Arguments:
    scales = (1 + torch.rand(outputs)) / 4096
    return {
        "x": random_int8(rows, inputs),
        "weight": random_int8(outputs, inputs),
        "scales": encode_scales(scales) if dtype == torch.float16 and not dynamic else scales,
        "token_scales": 0.5 + torch.rand(rows) if dynamic else None,
        "bias": 50 * torch.randn(outputs) if dynamic else 999 * random_int8(outputs).int(),
        "dtype": dtype,
    }


def _is_static_float16(call: SimpleNamespace) -> bool:
    return call.dtype == torch.float16 and call.token_scales is None


def _absent_or(tensor: Tensor | None, length: int, *types: torch.dtype) -> bool:
    """Returns whether `tensor` is None, or a vector of this length in one of these dtypes."""
    return tensor is None or (tensor.shape == (length,) and tensor.dtype in types)


def _bias_fits(c: SimpleNamespace) -> bool:
    if _is_static_float16(c):
        return _absent_or(c.bias, len(c.scales), torch.int32)
    return _absent_or(c.bias, len(c.scales), torch.int32, torch.float32)


quant_matmul: Operator = Operator(
    _quant_matmul,
    on_npu=_on_npu,
    on_cpu=cpu_operator("quant_matmul"),
    packs={"weight": pack_int8},
    sample_inputs={
        "dynamic": partial(_sample_inputs, dynamic=True),
        "static": partial(_sample_inputs, dynamic=False),
    },
    page="npu_quant_matmul",
    contracts=[
        INT8_CONTRACT,
        Contract(
            "the result is float16 or bfloat16",
            holds=lambda c: c.dtype in HALVES or (c.dtype == torch.float32 and c.x.is_cpu),
            broken_by=lambda c: {"dtype": torch.float64},
        ),
        Contract(
            "x has 2 dimensions, and is not empty",
            holds=lambda c: c.x.dim() == 2 and c.x.numel(),
            broken_by=lambda c: {"x": c.x[:0]},
            section="constraints",
        ),
        Contract(
            f"there are at most {MAX_INT8_COLUMNS:,} inputs, and as many outputs",
            holds=lambda c: max(c.x.shape[1], c.scales.numel()) <= MAX_INT8_COLUMNS,
            broken_by=lambda c: {"scales": c.scales.new_ones(MAX_INT8_COLUMNS + 1)},
            section="constraints",
        ),
        Contract(
            "the scales are one row: int64 for float16 with no token scales, and otherwise float32",
            holds=lambda c: (
                c.scales.dim() == 1
                and c.scales.dtype == (torch.int64 if _is_static_float16(c) else torch.float32)
            ),
            broken_by=lambda c: {"scales": encode_scales(c.scales)},
            section="constraints",
        ),
        Contract(
            "the token scales are float32, one a row",
            holds=lambda c: _absent_or(c.token_scales, len(c.x), torch.float32),
            broken_by=lambda c: {"token_scales": c.token_scales[:, None]},
        ),
        Contract(
            "the bias is one row of int32, or of float32 unless the scales are int64",
            holds=_bias_fits,
            broken_by=lambda c: {"bias": c.bias.half()},
            section="constraints",
        ),
    ],
)
