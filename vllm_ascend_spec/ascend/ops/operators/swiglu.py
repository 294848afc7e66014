"""SiLU of a row's first half, times its second."""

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


def _swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return torch.nn.functional.silu(gate) * up


def _sample_inputs(dtype: Any, rows: int = 5, size: int = 1536) -> Arguments:
    return {"x": random(dtype, rows, 2 * size)}


swiglu = Operator(
    _swiglu,
    on_npu=lambda x: torch.ops.npu.npu_swiglu(x),
    on_cpu=native_operator("swiglu"),
    sample_inputs={"": _sample_inputs},
    page="npu_swiglu",
    contracts=[
        Contract(
            "x is float32, float16 or bfloat16",
            lambda c: same_type(c.x),
            lambda c: {"x": c.x.double()},
        ),
        Contract("x is contiguous", lambda c: c.x.is_contiguous(), lambda c: {"x": c.x[:, ::2]}),
        Contract(
            "x is not empty and splits in two",
            lambda c: c.x.numel() and c.x.shape[-1] % 2 == 0,
            lambda c: {"x": c.x[:1, 1:]},
        ),
    ],
)
