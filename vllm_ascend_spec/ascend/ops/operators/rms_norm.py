"""RMS norm over the last dimension."""

import torch
from torch import Tensor

from vllm_ascend_spec.ascend.ops.operators.operator import (
    Arguments,
    Contract,
    Operator,
    random,
    same_dtype,
)
from vllm_ascend_spec.ascend.runtime.emulator.device import native


def _rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> Tensor:
    return torch.nn.functional.rms_norm(x, list(gamma.shape), gamma, epsilon)


def _sample_inputs(dtype: torch.dtype, rows: int = 5, size: int = 128) -> Arguments:
    return {"x": random(dtype, rows, 3, size), "gamma": random(dtype, size), "epsilon": 1e-5}


rms_norm = Operator(
    _rms_norm,
    on_npu=lambda x, gamma, epsilon: torch.ops.npu.npu_rms_norm(x, gamma, epsilon)[0],
    on_cpu=lambda x, gamma, epsilon: native().rms_norm.default(x.contiguous(), gamma, epsilon),
    sample_inputs={"": _sample_inputs},
    page="npu_rms_norm",
    contracts=[
        Contract(
            "x and gamma have one type",
            holds=lambda c: same_dtype(c.x, c.gamma),
            broken_by=lambda c: {"gamma": c.gamma.float()},
            section="constraints",
        ),
        Contract(
            "x has 2 to 8 dimensions and ends in gamma's shape",
            holds=lambda c: 2 <= c.x.dim() <= 8 and c.x.shape[-1:] == c.gamma.shape,
            broken_by=lambda c: {"x": c.gamma},
        ),
    ],
)
