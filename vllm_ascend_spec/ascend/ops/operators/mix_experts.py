"""Combines each token's expert outputs into their weighted sum.

torch_npu has no page for it. Its rules are CANN's, in moe/moe_token_unpermute of
hicann/ops-transformer, whose kernel sums in float32 and does not read a row whose weight is zero.
"""

import torch
from torch import Tensor

from vllm_ascend_spec.ascend.ops.operators.operator import (
    Arguments,
    Contract,
    Operator,
    random,
    same_dtype,
    within,
)
from vllm_ascend_spec.ascend.runtime.emulator.device import cpu_operator

_MAX_K = 512


def _mix_experts(
    rows: Tensor,  # [rows, hidden]; the experts' outputs
    places: Tensor,  # [tokens * k]; the row of each choice
    weights: Tensor,  # [tokens, k]; zero for another rank's expert
) -> Tensor:
    chosen = rows.index_select(0, places).masked_fill_((weights == 0).view(-1, 1), 0)
    return (chosen.unflatten(0, weights.shape) * weights[..., None]).sum(dim=1).to(rows.dtype)


def _sample_inputs(dtype: torch.dtype, tokens: int = 5, k: int = 4, size: int = 576) -> Arguments:
    rows = random(dtype, tokens * k, size)
    places = torch.randperm(tokens * k).int()
    rows[0] = torch.nan  # A rank may have computed no row at all.
    weights = torch.rand(tokens, k) * (places != 0).view(tokens, k)
    return {"rows": rows, "places": places, "weights": weights}


mix_experts = Operator(
    _mix_experts,
    on_npu=lambda *tensors: torch.ops.npu.npu_moe_token_unpermute(*tensors),
    on_cpu=cpu_operator("mix_experts"),
    sample_inputs={"": _sample_inputs},
    page="npu_moe_token_unpermute",
    contracts=[
        Contract(
            "the rows and the weights are floats, and the places int32",
            holds=lambda c: (
                same_dtype(c.rows) and same_dtype(c.weights) and c.places.dtype == torch.int32
            ),
            broken_by=lambda c: {"places": c.places.long()},
        ),
        Contract(
            f"each token has at most {_MAX_K} weights, and each weight a place",
            holds=lambda c: (
                c.rows.dim() == c.weights.dim() == 2
                and c.weights.shape[1] <= _MAX_K
                and c.places.shape == (c.weights.numel(),)
            ),
            broken_by=lambda c: {"places": c.places[1:]},
        ),
        Contract(
            "each place is a row's",
            holds=lambda c: within(c.places, 0, len(c.rows) - 1),
            broken_by=lambda c: {"places": c.places - 1},
            reads_values=True,
        ),
    ],
)
