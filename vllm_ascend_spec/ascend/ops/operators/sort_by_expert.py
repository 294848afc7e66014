"""Copies each token once for each of its experts on this rank, and sorts the copies by expert."""

from functools import partial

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


def _sort_by_expert(
    x: Tensor, ids: Tensor, experts: int, first: int, end: int, counted: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Takes `x` [tokens, hidden] and `ids` [tokens, k]. This rank holds experts [first, end).

    Returns:
        rows: [tokens * k, hidden], undefined after the last end.
        places: [tokens * k]; the row of each choice, or -1 if another rank holds its expert.
        ends: [end - first]; where each local expert's rows end, or if `counted` how many it has.
    """
    is_local = (ids.flatten() >= first) & (ids.flatten() < end)
    sort_keys = ids.flatten().where(is_local, experts)
    order = sort_keys.argsort(stable=True)
    ends = (sort_keys <= torch.arange(first, end, device=x.device)[:, None]).sum(dim=1)
    if counted:
        ends = ends.diff(prepend=ends.new_zeros(1))
    return x[order // ids.shape[1]], order.argsort().int().where(is_local, -1), ends


def _on_npu(
    x: Tensor, ids: Tensor, experts: int, first: int, end: int, counted: bool
) -> tuple[Tensor, Tensor, Tensor]:
    rows, places, ends, _ = torch.ops.npu.npu_moe_init_routing_v2(
        x,
        ids,
        expert_num=experts,
        expert_tokens_num_flag=True,
        expert_tokens_num_type=int(counted),
        active_expert_range=[first, end],
    )
    return rows, places, ends


def _sample_inputs(
    dtype: torch.dtype,
    first: int,
    end: int,
    counted: bool = False,
    tokens: int = 5,
    size: int = 576,
) -> Arguments:
    # Each token takes 9 of the 16 experts, so that it has one in either half.
    ids = torch.rand(tokens, 16).argsort(dim=1)[:, :9].int()
    return {
        "x": random(dtype, tokens, size),
        "ids": ids,
        "experts": 16,
        "first": first,
        "end": end,
        "counted": counted,
    }


sort_by_expert = Operator(
    _sort_by_expert,
    on_npu=_on_npu,
    on_cpu=cpu_operator("sort_by_expert"),
    sample_inputs={
        "all experts": partial(_sample_inputs, first=0, end=16),
        "one rank's experts": partial(_sample_inputs, first=8, end=16),
        "counted": partial(_sample_inputs, first=8, end=16, counted=True),
    },
    defined=lambda call, results: [results[0][: int(results[1].max()) + 1], *results[1:]],
    page="npu_moe_init_routing_v2",
    contracts=[
        Contract(
            "x is float32, float16 or bfloat16, and the ids are int32",
            holds=lambda c: same_dtype(c.x) and c.ids.dtype == torch.int32,
            broken_by=lambda c: {"ids": c.ids.long()},
        ),
        Contract(
            "x and the ids have 2 dimensions, and the same tokens",
            holds=lambda c: c.x.dim() == c.ids.dim() == 2 and len(c.x) == len(c.ids),
            broken_by=lambda c: {"ids": c.ids[1:]},
        ),
        Contract(
            "the range is not empty, and lies among at most 10,240 experts",
            holds=lambda c: 0 <= c.first < c.end <= c.experts <= 10_240,
            broken_by=lambda c: {"end": 17},
        ),
        Contract(
            "each id is an expert's",
            holds=lambda c: within(c.ids, 0, c.experts - 1),
            broken_by=lambda c: {"ids": c.ids + 16},
            reads_values=True,
        ),
    ],
)
