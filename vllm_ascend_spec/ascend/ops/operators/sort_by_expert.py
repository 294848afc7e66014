"""Copies each token once for each of its experts on this rank, and sorts the copies by expert."""

from functools import partial

import torch
from torch import Tensor

from vllm_ascend_spec.ascend.ops.operators.grouped_matmul import COUNTS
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
    x: Tensor, ids: Tensor, experts: int, first: int, end: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Takes `x` [tokens, hidden] and `ids` [tokens, k]. This rank holds experts [first, end).

    Returns:
        rows: [tokens * k, hidden], undefined after the last local expert's.
        places: [tokens * k]; the row of each choice, or -1 if another rank holds its expert.
        counts: [end - first]; each local expert's number of rows.
    """
    is_local = (ids.flatten() >= first) & (ids.flatten() < end)
    sort_keys = ids.flatten().where(is_local, experts)
    order = sort_keys.argsort(stable=True)
    counts = (sort_keys == torch.arange(first, end, device=x.device)[:, None]).sum(dim=1)
    return x[order // ids.shape[1]], order.argsort().int().where(is_local, -1), counts


def init_routing(
    x: Tensor, ids: Tensor, experts: int, first: int, end: int, **modes: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Calls torch_npu. Its fourth result has the rows' scales, if `modes` ask it to quantize."""
    return torch.ops.npu.npu_moe_init_routing_v2(
        x,
        ids,
        expert_num=experts,
        expert_tokens_num_flag=True,
        expert_tokens_num_type=COUNTS,
        active_expert_range=[first, end],
        **modes,
    )


def _sample_inputs(
    dtype: torch.dtype,
    first: int,
    end: int,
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
    }


sort_by_expert = Operator(
    _sort_by_expert,
    on_npu=lambda *arguments: init_routing(*arguments)[:3],
    on_cpu=cpu_operator("sort_by_expert"),
    sample_inputs={
        "all experts": partial(_sample_inputs, first=0, end=16),
        "one rank's experts": partial(_sample_inputs, first=8, end=16),
    },
    defined=lambda call, results: [results[0][: results[2].sum()], *results[1:]],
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
