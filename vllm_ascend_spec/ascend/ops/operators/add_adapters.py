"""Applies all of a layer's LoRA adapters in two plain matrix products, whose shapes never change.

The first multiplies each row by every adapter's A. The columns of the other adapters are then
zeroed, and the second product adds every adapter's B. So a graph serves any mix of adapters, and
nothing is sorted, gathered or read back.
"""

import torch
from torch import Tensor
from torch.nn.functional import linear

from vllm_ascend_spec.ascend.ops.operators.linear import pack_weight
from vllm_ascend_spec.ascend.ops.operators.operator import Arguments, Operator, random
from vllm_ascend_spec.ascend.runtime.emulator.device import cpu_operator


def _add_adapters(
    y: Tensor,  # [tokens, outputs]
    x: Tensor,  # [tokens, inputs]
    a: Tensor,  # [adapters * rank, inputs]
    b: Tensor,  # [outputs, adapters * rank]
    is_other: Tensor,  # [tokens, adapters]; true wherever an adapter is not the row's own
    rank: int,  # the CPU's packed weights are padded, so their shapes do not tell
) -> None:
    inner = linear(x, a)
    # Another adapter's columns may have overflowed, and a product with zero would keep the NaN.
    inner.view(*is_other.shape, rank).masked_fill_(is_other[:, :, None], 0)
    y.add_(linear(inner, b))


def _sample_inputs(
    dtype: torch.dtype, rows: int = 5, inputs: int = 576, outputs: int = 200, rank: int = 16
) -> Arguments:
    adapters = 3
    return {
        "y": random(dtype, rows, outputs),
        "x": random(dtype, rows, inputs),
        "a": random(dtype, adapters * rank, inputs) * inputs**-0.5,
        "b": random(dtype, outputs, adapters * rank) * rank**-0.5,
        # Every fourth row is the base model's.
        "is_other": torch.arange(rows)[:, None] % (adapters + 1) != torch.arange(adapters),
        "rank": rank,
    }


add_adapters = Operator(
    _add_adapters,
    on_npu=_add_adapters,
    on_cpu=cpu_operator("add_adapters"),
    mutates=("y",),
    packs={"a": pack_weight, "b": pack_weight},
    sample_inputs={"": _sample_inputs},
)
