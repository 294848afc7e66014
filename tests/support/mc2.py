"""Has two ranks of vllm-ascend send tokens to experts by MC2, as 16 or more would on an A2.

Only under MC2 may ranks differ in their rows, and so only there does a decode node skip the
exchange between them. The formulas model that freedom and its limit, `global_bs`, and none of the
operators' other rules.
"""

import torch
import torch.distributed as dist
from vllm.distributed import get_ep_group

from tests.support.vendor_engine.operators.rules import (
    TORCH_NPU,
    implemented,
    operator,
    poison,
    require,
)


def _summed(tensor):
    dist.all_reduce(tensor, group=get_ep_group().device_group)
    return tensor


@operator(TORCH_NPU)
def npu_moe_distribute_dispatch_v2(
    x, expert_ids, *, ep_world_size, ep_rank_id, moe_expert_num, global_bs, **options
):
    implemented(global_bs and not options["quant_mode"], "unequal ranks and unquantized rows")
    require(len(x) * ep_world_size <= global_bs, "no rank has more than its share of global_bs")
    own = slice(start := ep_rank_id * global_bs // ep_world_size, start + len(x))
    rows = x.new_zeros(global_bs, x.shape[1])
    choices = torch.zeros(global_bs, expert_ids.shape[1], dtype=torch.int64)  # 0 is no expert
    rows[own], choices[own] = x, expert_ids + 1
    local = moe_expert_num // ep_world_size
    experts = _summed(choices).flatten() - 1 - ep_rank_id * local
    experts = experts.where((experts >= 0) & (experts < local), local)
    order, counts = experts.argsort(stable=True), experts.bincount(minlength=local + 1)[:local]
    received = _summed(rows)[order // expert_ids.shape[1]]
    received[int(counts.sum()) :] = torch.nan
    listing = counts if options["expert_token_nums_type"] else counts.cumsum(0)
    scales, spare, expand_scales = (poison([1], torch.float32) for _ in range(3))
    return received, scales, order, listing, counts.clone(), spare, expand_scales


@operator(TORCH_NPU)
def npu_moe_distribute_combine_v2(
    expand_x, expert_scales, *, assist_info_for_combine, ep_send_counts, global_bs, **options
):
    count, (tokens, choices) = int(ep_send_counts.sum()), expert_scales.shape
    results = expand_x.new_zeros(global_bs * choices, expand_x.shape[1])
    results[assist_info_for_combine[:count]] = expand_x[:count]
    start = options["ep_rank_id"] * global_bs // options["ep_world_size"]
    own = _summed(results).unflatten(0, (global_bs, choices))[start : start + tokens]
    return (own * expert_scales[..., None]).sum(dim=1).to(expand_x.dtype)


def install():
    import torch_npu
    from vllm_ascend import ascend_forward_context as routes

    from tests.support.vendor_engine import graphs

    for formula in (npu_moe_distribute_dispatch_v2, npu_moe_distribute_combine_v2):
        setattr(torch_npu, formula.__name__, graphs.operator(formula.__name__, formula))

    def select(tokens, config, capacity, *_):
        fits = tokens is None or tokens <= capacity
        return routes.MoECommType.MC2 if fits else routes.MoECommType.ALLGATHER

    routes._MOE_COMM_SELECTORS[routes.MoECommPolicy.CAPACITY_AND_EXPERT_DENSITY] = select
