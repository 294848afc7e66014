"""A matrix product with a weight that was packed once."""

from typing import Any

import torch
from torch import Tensor

from vllm_ascend_spec import device
from vllm_ascend_spec.device.host import native, native_operator
from vllm_ascend_spec.operators.operator import Arguments, Operator, random


def _linear(x: Tensor, weight: Tensor, outputs: int, bias: Tensor | None) -> Tensor:
    return torch.nn.functional.linear(x, weight, bias)


def pack_weight(weight: Tensor) -> Tensor:
    """[outputs, inputs] in the form that `linear` takes."""
    return native().pack(weight) if device.current().name == "host" else weight


def _trial(dtype: Any, rows: int = 5, inputs: int = 576, outputs: int = 200) -> Arguments:
    x, weight = random(dtype, rows, inputs), random(dtype, outputs, inputs)
    return {"x": x, "weight": weight, "outputs": outputs, "bias": random(dtype, outputs)}


linear = Operator(
    _linear,
    on_npu=_linear,
    on_host=native_operator("linear"),
    packs={"weight": pack_weight},
    trials={"": _trial},
)
