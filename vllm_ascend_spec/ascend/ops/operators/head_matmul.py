"""Multiplies each head's part of the rows by that head's own packed weight."""

from functools import partial

import torch
from torch import Tensor

from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.ops.operators.operator import (
    Arguments,
    Contract,
    Operator,
    random,
    same_dtype,
)
from vllm_ascend_spec.ascend.runtime.emulator.device import cpu_operator, native

_MAX_STRIDE = 65_535  # of the rows that the operator transposes itself, in elements
_SWAPPED = [1, 0, 2]  # rows and heads change places


def _head_matmul(
    x: Tensor,  # [rows, heads, inputs]
    weight: Tensor,  # [heads, outputs, inputs]
    outputs: int,  # the CPU's packed weight is padded, so its shape does not tell
) -> Tensor:
    return torch.einsum("rhi,hoi->rho", x, weight)


def _on_npu(x: Tensor, weight: Tensor, outputs: int) -> Tensor:
    multiply = torch.ops.npu.npu_transpose_batchmatmul
    if x.shape[1] * x.shape[2] <= _MAX_STRIDE:
        return multiply(x, weight.mT, perm_x1=_SWAPPED, perm_y=_SWAPPED)
    return multiply(x.transpose(0, 1), weight.mT, perm_y=_SWAPPED)  # all of DeepSeek's heads


def pack_heads(weight: Tensor) -> Tensor:
    """Returns a weight of [heads, outputs, inputs] in the layout that `head_matmul` takes."""
    if runtime.current().name == "host" and not head_matmul.calls_torch_npu:
        return native().pack_experts(weight.contiguous())
    return weight.mT.contiguous().mT


def _sample_inputs(
    dtype: torch.dtype, rows: int = 5, heads: int = 4, inputs: int = 128, outputs: int = 512
) -> Arguments:
    x = random(dtype, rows, heads, inputs + 64)[..., :inputs]  # a query beside its rotary part
    return {"x": x, "weight": random(dtype, heads, outputs, inputs), "outputs": outputs}


head_matmul: Operator = Operator(
    _head_matmul,
    on_npu=_on_npu,
    on_cpu=cpu_operator("head_matmul"),
    packs={"weight": pack_heads},
    sample_inputs={
        "": _sample_inputs,
        "128 heads": partial(_sample_inputs, heads=128, inputs=512, outputs=16),
    },
    page="npu_transpose_batchmatmul",
    contracts=[
        Contract(
            "x and the weight have one type",
            holds=lambda c: same_dtype(c.x, c.weight),
            broken_by=lambda c: {"x": c.x.float()},
        ),
        Contract(
            "x has 3 dimensions, and each head has a weight",
            holds=lambda c: c.x.dim() == 3 and c.x.shape[1] == len(c.weight),
            broken_by=lambda c: {"x": c.x[:, 1:]},
        ),
        Contract(
            "inputs and outputs are multiples of 16",
            holds=lambda c: c.x.shape[2] % 16 == c.outputs % 16 == 0,
            broken_by=lambda c: {"x": c.x[..., 8:]},
            section="constraints",
        ),
    ],
)
