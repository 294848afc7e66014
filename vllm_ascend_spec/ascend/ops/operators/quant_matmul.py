"""The product of int8 rows and an int8 weight that was packed once, scaled back to floats."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.limits import MAX_INT8_COLUMNS
from vllm_ascend_spec.ascend.ops.operators.operator import HALVES, Arguments, Contract, Operator
from vllm_ascend_spec.ascend.runtime.emulator.device import native, native_operator

# An int64 scale holds a float32's first 19 bits, and a mark: npu_trans_quant_param's page.
_SCALE_BITS, _SCALE_MARK = 0xFFFFE000, 1 << 46


def encode_scales(scales: Tensor) -> Tensor:
    """To the nearest. Given floats, torch_npu would truncate them, in one more launch a call."""
    bits = scales.cpu().view(torch.int32).long() + 0x1000
    return (bits & _SCALE_BITS | _SCALE_MARK).to(scales.device)


def _quant_matmul(
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    token_scales: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """An int32 bias is added before the scales, and a float32 one after them."""
    if scales.dtype == torch.int64:
        scales = (scales & _SCALE_BITS).int().view(torch.float32)
    sums = x.double() @ weight.double().T
    if bias is not None and bias.dtype == torch.int32:
        sums, bias = sums + bias, None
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
        x, weight.T, scales, pertoken_scale=token_scales, bias=bias, output_dtype=dtype
    )


def pack_int8(weight: Tensor) -> Tensor:
    """[outputs, inputs] in the form that `quant_matmul` takes."""
    if runtime.current().name == "host" and not quant_matmul.calls_torch_npu:
        return native().pack_int8(weight[None])
    return weight.T.contiguous().T


def random_int8(*shape: int) -> Tensor:
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def _sample_inputs(
    dtype: Any, dynamic: bool, rows: int = 5, inputs: int = 576, outputs: int = 200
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


def _is_static_float16(call: Any) -> bool:
    return call.dtype == torch.float16 and call.token_scales is None


def _absent_or(tensor: Tensor | None, length: int, *types: torch.dtype) -> bool:
    return tensor is None or (tensor.shape == (length,) and tensor.dtype in types)


quant_matmul: Operator = Operator(
    _quant_matmul,
    on_npu=_on_npu,
    on_cpu=native_operator("quant_matmul"),
    packs={"weight": pack_int8},
    sample_inputs={
        "dynamic": partial(_sample_inputs, dynamic=True),
        "static": partial(_sample_inputs, dynamic=False),
    },
    page="npu_quant_matmul",
    contracts=[
        Contract(
            "x and the weight are int8",
            lambda c: c.x.dtype == c.weight.dtype == torch.int8,
            lambda c: {"x": c.x.short()},
        ),
        Contract(
            "the result is float16 or bfloat16",
            lambda c: c.dtype in HALVES or (c.dtype == torch.float32 and c.x.is_cpu),
            lambda c: {"dtype": torch.float64},
        ),
        Contract(
            "x has 2 dimensions, and is not empty",
            lambda c: c.x.dim() == 2 and c.x.numel(),
            lambda c: {"x": c.x[:0]},
            "constraints",
        ),
        Contract(
            f"there are at most {MAX_INT8_COLUMNS:,} inputs, and as many outputs",
            lambda c: max(c.x.shape[1], c.scales.numel()) <= MAX_INT8_COLUMNS,
            lambda c: {"scales": c.scales.new_ones(MAX_INT8_COLUMNS + 1)},
            "constraints",
        ),
        Contract(
            "the scales are one row: int64 for float16 with no token scales, and otherwise float32",
            lambda c: (
                c.scales.dim() == 1
                and c.scales.dtype == (torch.int64 if _is_static_float16(c) else torch.float32)
            ),
            lambda c: {"scales": encode_scales(c.scales)},
            "constraints",
        ),
        Contract(
            "the token scales are float32, one a row",
            lambda c: _absent_or(c.token_scales, len(c.x), torch.float32),
            lambda c: {"token_scales": c.token_scales[:, None]},
        ),
        Contract(
            "the bias is one row of int32, or of float32 unless the scales are int64",
            lambda c: _absent_or(
                c.bias, len(c.scales), torch.int32, *[torch.float32] * (not _is_static_float16(c))
            ),
            lambda c: {"bias": c.bias.half()},
            "constraints",
        ),
    ],
)
