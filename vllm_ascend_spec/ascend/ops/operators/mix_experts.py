"""Each token's weighted sum of its experts' rows.

In plain operators: npu_moe_finalize_routing's page lists no A3, and npu_moe_token_unpermute has no
page to say what it does with another rank's rows.
"""

from typing import Any

import torch
from torch import Tensor

from vllm_ascend_spec.ascend.ops.operators.operator import Arguments, Operator, random
from vllm_ascend_spec.ascend.runtime.emulator.device import native_operator


def _mix_experts(rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    """`places` is [tokens * k], with -1 for another rank's expert. `weights` is [tokens, k]."""
    # A zero weight would not do, for the row that stands in may hold NaN.
    chosen = rows.index_select(0, places.clamp(min=0)).masked_fill_((places < 0)[:, None], 0)
    return (chosen.unflatten(0, weights.shape) * weights[..., None]).sum(dim=1).to(rows.dtype)


def _sample_inputs(dtype: Any, tokens: int = 5, k: int = 4, size: int = 576) -> Arguments:
    rows, places = random(dtype, tokens * k, size), torch.randperm(tokens * k).int()
    rows[0], places[places == 0] = torch.nan, -1
    return {"rows": rows, "places": places, "weights": torch.rand(tokens, k)}


mix_experts = Operator(
    _mix_experts,
    on_npu=_mix_experts,
    on_cpu=native_operator("mix_experts"),
    sample_inputs={"": _sample_inputs},
)
