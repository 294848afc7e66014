"""The RMS norm of a sum, and that sum."""

from typing import Any

import torch
from torch import Tensor

from vllm_ascend_spec.ascend.ops.operators.operator import (
    Arguments,
    Contract,
    Operator,
    random,
    same_type,
)
from vllm_ascend_spec.ascend.runtime.emulator.device import native_operator


def _add_rms_norm(
    x: Tensor, residual: Tensor, gamma: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return torch.nn.functional.rms_norm(total, list(gamma.shape), gamma, epsilon), total


def _on_npu(x: Tensor, residual: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    normed, _, total = torch.ops.npu.npu_add_rms_norm(x, residual, gamma, epsilon)
    return normed, total


def _sample_inputs(dtype: Any, rows: int = 5, size: int = 576) -> Arguments:
    x, residual = random(dtype, 2, rows, size)
    return {"x": x, "residual": residual, "gamma": random(dtype, size), "epsilon": 1e-5}


add_rms_norm = Operator(
    _add_rms_norm,
    on_npu=_on_npu,
    on_cpu=native_operator("add_rms_norm"),
    sample_inputs={"": _sample_inputs},
    page="npu_add_rms_norm",
    contracts=[
        Contract(
            "all inputs have one type",
            lambda c: same_type(c.x, c.residual, c.gamma),
            lambda c: {"gamma": c.gamma.float()},
        ),
        Contract("x is not empty", lambda c: c.x.numel(), lambda c: {"x": c.x[:0]}),
        Contract(
            "x has the residual's shape and ends in gamma's",
            lambda c: c.x.shape == c.residual.shape and c.x.shape[-1:] == c.gamma.shape,
            lambda c: {"residual": c.residual[:1]},
        ),
    ],
)
