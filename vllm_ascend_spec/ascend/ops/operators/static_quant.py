"""Quantizes rows to int8 with a calibrated factor and offset for each column."""

import torch
from torch import Tensor

from vllm_ascend_spec.ascend.ops.operators.dynamic_quant import far_from_ties
from vllm_ascend_spec.ascend.ops.operators.operator import Arguments, Contract, Operator, same_dtype
from vllm_ascend_spec.ascend.runtime.emulator.device import cpu_operator


def _static_quant(x: Tensor, factors: Tensor, offsets: Tensor) -> Tensor:
    steps = x.float() * factors.float() + offsets.float()
    return steps.nan_to_num(0).round().clamp(-128, 127).to(torch.int8)


def _on_npu(x: Tensor, factors: Tensor, offsets: Tensor) -> Tensor:
    # The last argument makes it multiply by the factors instead of dividing, as vllm-ascend does.
    return torch.ops.npu.npu_quantize(x, factors, offsets, torch.qint8, -1, False)


def _sample_inputs(dtype: torch.dtype, rows: int = 5, size: int = 576) -> Arguments:
    """Builds offsets that push some values out of int8's range."""
    factors, offsets = 2.0 ** torch.randint(3, (size,)), torch.randint(-40, 41, (size,))
    x = far_from_ties(rows, size) / factors
    return {"x": x.to(dtype), "factors": factors.to(dtype), "offsets": offsets.to(dtype)}


static_quant = Operator(
    _static_quant,
    on_npu=_on_npu,
    on_cpu=cpu_operator("static_quant"),
    sample_inputs={"": _sample_inputs},
    page="npu_quantize",
    contracts=[
        Contract(
            "the factors and the offsets have the type of x",
            holds=lambda c: same_dtype(c.x, c.factors, c.offsets),
            broken_by=lambda c: {"factors": c.factors.float()},
        ),
        Contract(
            "there is a factor and an offset for each column",
            holds=lambda c: c.factors.shape == c.offsets.shape == c.x.shape[-1:],
            broken_by=lambda c: {"offsets": c.offsets[:1]},
        ),
    ],
)
