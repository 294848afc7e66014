"""Routes each token: chooses its k experts and their weights."""

from functools import partial

import torch
from torch import Tensor
from vllm.utils.math_utils import round_up

from vllm_ascend_spec.ascend.limits import MAX_EXPERTS
from vllm_ascend_spec.ascend.ops.operators.operator import Arguments, Contract, Operator, same_dtype
from vllm_ascend_spec.ascend.runtime.emulator.device import cpu_operator


def _best(scores: Tensor, count: int) -> Tensor:
    """Returns the indices of each row's `count` largest scores. The earlier one wins a tie."""
    return scores.argsort(dim=-1, descending=True, stable=True)[:, :count]


def _choose_experts(
    logits: Tensor, bias: Tensor | None, k: int, groups: int, kept_groups: int, sigmoid: bool
) -> tuple[Tensor, Tensor]:
    """Returns the weights and the expert ids, both [tokens, k], from logits [tokens, experts].

    The experts come from the best `kept_groups` groups. With a bias a group ranks by the sum of its
    best two experts, and otherwise by its best one. The bias affects only the choice, not the
    weights. A token's sigmoid weights are scaled to sum to one, and its softmax weights are not.
    """
    scores = logits.sigmoid() if sigmoid else logits.softmax(dim=-1)
    biased = (scores if bias is None else scores + bias).unflatten(1, (groups, -1))
    group_scores = biased.topk(1 if bias is None else 2).values.sum(dim=-1)
    dropped = (
        torch.ones_like(group_scores).bool().scatter(1, _best(group_scores, kept_groups), False)
    )
    ids = _best(biased.masked_fill(dropped[..., None], -torch.inf).flatten(1), k)
    weights = scores.gather(1, ids)
    return weights / (weights.sum(dim=1, keepdim=True) + 1e-20) if sigmoid else weights, ids.int()


def _on_npu(
    logits: Tensor, bias: Tensor | None, k: int, groups: int, kept_groups: int, sigmoid: bool
) -> tuple[Tensor, Tensor]:
    modes = {"group_select_mode": int(bias is not None), "norm_type": int(sigmoid)}
    weights, ids, _ = torch.ops.npu.npu_moe_gating_top_k(
        logits, k, bias=bias, k_group=kept_groups, group_count=groups, **modes
    )
    return weights, ids


def _sample_inputs(
    dtype: torch.dtype, biased: bool, groups: int, tokens: int = 5, size: int = 32, k: int = 8
) -> Arguments:
    """Ignores `dtype`, because we always route in float32."""
    experts = groups * size
    return {
        "logits": torch.randn(tokens, experts),
        "bias": torch.randn(experts) / 8 if biased else None,
        "k": k,
        "groups": groups,
        "kept_groups": -(-groups // 2),
        "sigmoid": biased,
    }


def groups_fit(experts: int, groups: int) -> bool:
    """Returns whether npu_moe_gating_top_k can split this many experts into this many groups."""
    size, rest = divmod(experts, groups)
    return not rest and size > 2 and round_up(size, 32) * groups <= MAX_EXPERTS


choose_experts = Operator(
    _choose_experts,
    on_npu=_on_npu,
    on_cpu=cpu_operator("choose_experts"),
    sample_inputs={
        "sigmoid, with a bias and groups": partial(_sample_inputs, biased=True, groups=8),
        "sigmoid, with a bias": partial(_sample_inputs, biased=True, groups=1),
        "softmax": partial(_sample_inputs, biased=False, groups=1),
    },
    page="npu_moe_gating_top_k",
    contracts=[
        Contract(
            "the bias has the logits' type",
            holds=lambda c: same_dtype(c.logits, c.logits if c.bias is None else c.bias),
            broken_by=lambda c: {"bias": c.bias.half()},
        ),
        Contract(
            "logits have 2 dimensions, and the bias has a value for each expert",
            holds=lambda c: (
                c.logits.dim() == 2 and (c.bias is None or c.bias.shape == c.logits.shape[1:])
            ),
            broken_by=lambda c: {"bias": c.bias[1:]},
        ),
        Contract(
            f"equal groups of more than 2 experts, in 32s, come to at most {MAX_EXPERTS:,}",
            holds=lambda c: c.groups > 0 and groups_fit(c.logits.shape[1], c.groups),
            broken_by=lambda c: {"groups": 128},
        ),
        Contract(
            "some of the groups are kept, and they hold k experts",
            holds=lambda c: (
                c.kept_groups <= c.groups
                and 0 < c.k <= c.logits.shape[1] // c.groups * c.kept_groups
            ),
            broken_by=lambda c: {"k": 129},
        ),
    ],
)
