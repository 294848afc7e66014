"""Quantizes each row to int8 with a scale of its own, and returns the rows and the scales."""

import torch
from torch import Tensor

from vllm_ascend_spec.ascend.ops.operators.operator import (
    Arguments,
    Contract,
    Operator,
    same_half_type,
)
from vllm_ascend_spec.ascend.runtime.emulator.device import cpu_operator


def _dynamic_quant(x: Tensor) -> tuple[Tensor, Tensor]:
    scales = x.float().abs().amax(dim=-1) / 127
    return (x.float() / scales[..., None]).nan_to_num(0).round().to(torch.int8), scales


def far_from_ties(rows: int, size: int) -> Tensor:
    """Returns sample values of up to 127 in magnitude that are exact in 16 bits.

    None is near a half, so every way of rounding to the nearest gives the same integer.
    """
    whole = torch.randint(-127, 128, (rows, size))
    return whole + (whole.abs() < 32) * torch.randint(-1, 2, (rows, size)) / 4


def _sample_inputs(dtype: torch.dtype, rows: int = 5, size: int = 576) -> Arguments:
    x = far_from_ties(rows, size)
    x[:, size // 2] = -127
    x[rows // 2] *= rows == 1  # padding can be all zeros
    return {"x": (x * 2.0 ** torch.randint(3, (rows, 1))).to(dtype)}


dynamic_quant = Operator(
    _dynamic_quant,
    on_npu=lambda x: torch.ops.npu.npu_dynamic_quant(x),
    on_cpu=cpu_operator("dynamic_quant"),
    sample_inputs={"": _sample_inputs},
    page="npu_dynamic_quant",
    contracts=[
        Contract(
            "x is float16 or bfloat16",
            holds=lambda c: same_half_type(c.x),
            broken_by=lambda c: {"x": c.x.double()},
        ),
        Contract(
            "x has more than 1 dimension",
            holds=lambda c: c.x.dim() > 1,
            broken_by=lambda c: {"x": c.x[0]},
        ),
    ],
)
