"""A linear layer's matrix product, with a weight that was packed ahead of time."""

import torch
from torch import Tensor

from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.ops.operators.operator import Arguments, Operator, random
from vllm_ascend_spec.ascend.runtime.emulator.device import cpu_operator, native


def _linear(x: Tensor, weight: Tensor, outputs: int, bias: Tensor | None) -> Tensor:
    return torch.nn.functional.linear(x, weight, bias)


def pack_weight(weight: Tensor) -> Tensor:
    """Returns a weight of [outputs, inputs] in the layout that `linear` takes."""
    return native().pack(weight) if runtime.current().name == "host" else weight


def _sample_inputs(
    dtype: torch.dtype, rows: int = 5, inputs: int = 576, outputs: int = 200
) -> Arguments:
    x, weight = random(dtype, rows, inputs), random(dtype, outputs, inputs)
    return {"x": x, "weight": weight, "outputs": outputs, "bias": random(dtype, outputs)}


linear = Operator(
    _linear,
    on_npu=_linear,
    on_cpu=cpu_operator("linear"),
    packs={"weight": pack_weight},
    sample_inputs={"": _sample_inputs},
)
