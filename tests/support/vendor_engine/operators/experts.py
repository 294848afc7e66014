"""Routed experts, as vllm-ascend runs them on an A2 with fewer than 16 ranks.

There every rank gathers all tokens, computes the rows of its own experts, and gives the others a
weight of zero. So no operator here communicates.
"""

import torch

from tests.support.vendor_engine.operators.rules import (
    TORCH_NPU,
    implemented,
    operator,
    poison,
    require,
    spans,
)
from vllm_ascend_spec.ascend.ops.operators.choose_experts import choose_experts
from vllm_ascend_spec.ascend.ops.operators.grouped_matmul import grouped_matmul
from vllm_ascend_spec.ascend.ops.operators.mix_experts import mix_experts
from vllm_ascend_spec.ascend.ops.operators.operator import same_dtype
from vllm_ascend_spec.ascend.ops.operators.sort_by_expert import sort_by_expert

_ENDS, _COUNTS = 0, 1  # the two ways to list the experts' rows


@operator(TORCH_NPU)
def npu_moe_gating_top_k(
    x,
    k,
    *,
    bias=None,
    k_group=1,
    group_count=1,
    group_select_mode=0,
    renorm=0,
    norm_type=0,
    out_flag=False,
    routed_scaling_factor=1.0,
    eps=1e-20,
):
    """The rules are those of our `choose_experts`. vllm-ascend sets `renorm`, despite the page."""
    require({group_select_mode, renorm, norm_type} <= {0, 1}, "each mode is 0 or 1")
    by_best_two = group_select_mode == 1
    implemented(by_best_two or bias is None or group_count == 1, "biased groups by their best two")
    implemented(not out_flag and eps == 1e-20, "the default epsilon, and no scores")
    groups = {"k": k, "groups": group_count, "kept_groups": k_group}
    choose_experts.check({"logits": x, "bias": bias} | groups)
    if bias is None and by_best_two:
        bias = torch.zeros(x.shape[1])
    weights, ids = choose_experts.formula(x.float(), bias, sigmoid=bool(norm_type), **groups)
    if renorm:
        weights = weights / (weights.sum(dim=1, keepdim=True) + eps)
    return (weights * routed_scaling_factor).to(x.dtype), ids, poison(x.shape, torch.float32)


@operator(TORCH_NPU)
def npu_moe_init_routing_v2(
    x,
    expert_idx,
    *,
    scale=None,
    active_num=-1,
    expert_num=-1,
    expert_tokens_num_type=0,
    expert_tokens_num_flag=False,
    quant_mode=-1,
    active_expert_range=(),
):
    """The rules are those of our `sort_by_expert`. A choice outside the range gets the place -1."""
    implemented(quant_mode == -1 and scale is None, "rows that are not quantized")
    implemented(active_num in (-1, 0) or active_num >= expert_idx.numel(), "dropping no row")
    listed = expert_tokens_num_flag and expert_tokens_num_type in (_ENDS, _COUNTS)
    implemented(listed, "listing the experts' ends or counts")
    first, end = active_expert_range or (0, expert_num)
    call = {"x": x, "ids": expert_idx, "experts": expert_num, "first": first, "end": end}
    sort_by_expert.check(call)
    rows, places, counts = sort_by_expert.formula(**call)
    rows[int(counts.sum()) :] = torch.nan
    listing = counts if expert_tokens_num_type == _COUNTS else counts.cumsum(0)
    return rows, places, listing, poison(places.shape, torch.float32)


@operator(TORCH_NPU)
def npu_grouped_matmul(
    x, weight, *, bias=None, group_list=None, split_item=0, group_type=None, group_list_type=0
):
    """The rules are those of our `grouped_matmul`. A weight is [experts, inputs, outputs]."""
    by_rows = len(x) == 1 and split_item in (2, 3) and group_type == 0
    implemented(by_rows and bias is None, "one tensor that is grouped by rows, and no bias")
    implemented(group_list_type in (_ENDS, _COUNTS), "a list of ends or counts")
    (rows,), weights = x, weight[0] if weight[0].dim() == 3 else torch.stack(weight)
    ends = group_list.cumsum(0, dtype=group_list.dtype) if group_list_type else group_list
    grouped_matmul.check(
        {"x": rows, "weight": weights, "counts": ends.diff(prepend=ends.new_zeros(1))}
    )
    require(rows.shape[1] == weights.shape[1], "a row has as many inputs as a weight")
    output = poison((len(rows), weights.shape[2]), rows.dtype)
    for span, own in zip(spans(ends.tolist(), len(rows)), weights, strict=True):
        if span.stop > span.start:
            output[span] = rows[span].float() @ own.float()
    return [output]


@operator(TORCH_NPU)
def npu_moe_token_unpermute(permuted_tokens, sorted_indices, probs=None):
    """Sums each token's weighted rows.

    It has no page. Its kernel (ops-transformer, moe/moe_token_unpermute) skips a choice whose
    weight is zero or whose place is past the rows, and reads any other place unchecked.
    """
    implemented(probs is not None, "weighted rows")
    require(same_dtype(permuted_tokens) and same_dtype(probs), "rows and weights are floats")
    shaped = permuted_tokens.dim() == probs.dim() == 2 and sorted_indices.shape == (probs.numel(),)
    require(shaped and sorted_indices.dtype == torch.int32, "each weight has an int32 place")
    is_read = (probs.flatten() != 0) & (sorted_indices < len(permuted_tokens))
    require(sorted_indices[is_read].ge(0).all(), "no place that is read is negative")
    weights = probs.float() * is_read.view_as(probs)
    return mix_experts.formula(permuted_tokens, sorted_indices.where(is_read, 0), weights)
