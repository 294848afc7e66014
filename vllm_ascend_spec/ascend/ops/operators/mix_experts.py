"""Combines each token's expert outputs into their weighted sum.

An NPU runs the torch formula too. The page of npu_moe_finalize_routing does not list the A3, and
npu_moe_token_unpermute has no page that says what it does with another rank's rows.
"""

import torch
from torch import Tensor

from vllm_ascend_spec.ascend.ops.operators.operator import Arguments, Operator, random
from vllm_ascend_spec.ascend.runtime.emulator.device import cpu_operator


def _mix_experts(
    rows: Tensor,  # [rows, hidden]; the experts' outputs
    places: Tensor,  # [tokens * k]; the row of each choice, or -1 for another rank's expert
    weights: Tensor,  # [tokens, k]
) -> Tensor:
    # A place of -1 reads row 0, which may hold NaN, so a weight of zero would not cancel it.
    chosen = rows.index_select(0, places.clamp(min=0)).masked_fill_((places < 0)[:, None], 0)
    return (chosen.unflatten(0, weights.shape) * weights[..., None]).sum(dim=1).to(rows.dtype)


def _sample_inputs(dtype: torch.dtype, tokens: int = 5, k: int = 4, size: int = 576) -> Arguments:
    rows = random(dtype, tokens * k, size)
    places = torch.randperm(tokens * k).int()
    rows[0] = torch.nan
    places[places == 0] = -1
    return {"rows": rows, "places": places, "weights": torch.rand(tokens, k)}


mix_experts = Operator(
    _mix_experts,
    on_npu=_mix_experts,
    on_cpu=cpu_operator("mix_experts"),
    sample_inputs={"": _sample_inputs},
)
