"""Adds the residual, and returns the RMS norm of the sum together with the sum."""

import torch
from torch import Tensor

from vllm_ascend_spec.ascend.ops.operators.operator import (
    Arguments,
    Contract,
    Operator,
    random,
    same_dtype,
)
from vllm_ascend_spec.ascend.runtime.emulator.device import cpu_operator


def _add_rms_norm(
    x: Tensor, residual: Tensor, gamma: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return torch.nn.functional.rms_norm(total, list(gamma.shape), gamma, epsilon), total


def _on_npu(x: Tensor, residual: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    normed, _, total = torch.ops.npu.npu_add_rms_norm(x, residual, gamma, epsilon)
    return normed, total


def _sample_inputs(dtype: torch.dtype, rows: int = 5, size: int = 576) -> Arguments:
    x, residual = random(dtype, 2, rows, size)
    return {"x": x, "residual": residual, "gamma": random(dtype, size), "epsilon": 1e-5}


add_rms_norm = Operator(
    _add_rms_norm,
    on_npu=_on_npu,
    on_cpu=cpu_operator("add_rms_norm"),
    sample_inputs={"": _sample_inputs},
    page="npu_add_rms_norm",
    contracts=[
        Contract(
            "all inputs have one type",
            holds=lambda c: same_dtype(c.x, c.residual, c.gamma),
            broken_by=lambda c: {"gamma": c.gamma.float()},
        ),
        Contract("x is not empty", holds=lambda c: c.x.numel(), broken_by=lambda c: {"x": c.x[:0]}),
        Contract(
            "x has the residual's shape and ends in gamma's",
            holds=lambda c: c.x.shape == c.residual.shape and c.x.shape[-1:] == c.gamma.shape,
            broken_by=lambda c: {"residual": c.residual[:1]},
        ),
    ],
)
