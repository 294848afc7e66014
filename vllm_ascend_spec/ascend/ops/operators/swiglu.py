"""SwiGLU: the SiLU of a row's first half, times its second half."""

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


def _swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


def _sample_inputs(dtype: torch.dtype, rows: int = 5, size: int = 1536) -> Arguments:
    return {"x": random(dtype, rows, 2 * size)}


swiglu = Operator(
    _swiglu,
    on_npu=lambda x: torch.ops.npu.npu_swiglu(x),
    on_cpu=cpu_operator("swiglu"),
    sample_inputs={"": _sample_inputs},
    page="npu_swiglu",
    contracts=[
        Contract(
            "x is float32, float16 or bfloat16",
            holds=lambda c: same_dtype(c.x),
            broken_by=lambda c: {"x": c.x.double()},
        ),
        Contract(
            "x is contiguous",
            holds=lambda c: c.x.is_contiguous(),
            broken_by=lambda c: {"x": c.x[:, ::2]},
        ),
        Contract(
            "x is not empty and splits in two",
            holds=lambda c: c.x.numel() and c.x.shape[-1] % 2 == 0,
            broken_by=lambda c: {"x": c.x[:1, 1:]},
        ),
    ],
)
