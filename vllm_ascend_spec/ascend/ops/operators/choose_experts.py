"""Each token's k experts, and their weights."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.utils.math_utils import round_up

from vllm_ascend_spec.ascend.limits import MAX_EXPERTS
from vllm_ascend_spec.ascend.ops.operators.operator import Arguments, Contract, Operator, same_type
from vllm_ascend_spec.ascend.runtime.emulator.device import native_operator


def _best(keys: Tensor, count: int) -> Tensor:
    return keys.argsort(dim=-1, descending=True, stable=True)[:, :count]


def _choose_experts(
    logits: Tensor, bias: Tensor | None, k: int, groups: int, kept_groups: int, sigmoid: bool
) -> tuple[Tensor, Tensor]:
    """The bias sways only the choice. A token's sigmoids are scaled to a sum of one, and its
    softmax weights are not. With a bias a group counts its best two, and otherwise its best."""
    scores = logits.sigmoid() if sigmoid else logits.softmax(dim=-1)
    keys = (scores if bias is None else scores + bias).unflatten(1, (groups, -1))
    group_keys = keys.topk(1 if bias is None else 2).values.sum(dim=-1)
    dropped = torch.ones_like(group_keys).bool().scatter(1, _best(group_keys, kept_groups), False)
    ids = _best(keys.masked_fill(dropped[..., None], -torch.inf).flatten(1), k)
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
    dtype: Any, biased: bool, groups: int, tokens: int = 5, size: int = 32, k: int = 8
) -> Arguments:
    """In float32, as we call it."""
    experts = groups * size
    call: Arguments = {"logits": torch.randn(tokens, experts)}
    call |= {"bias": torch.randn(experts) / 8 if biased else None, "k": k}
    return call | {"groups": groups, "kept_groups": -(-groups // 2), "sigmoid": biased}


def has_fit_groups(experts: int, groups: int) -> bool:
    size, rest = divmod(experts, groups)
    return not rest and size > 2 and round_up(size, 32) * groups <= MAX_EXPERTS


choose_experts = Operator(
    _choose_experts,
    on_npu=_on_npu,
    on_cpu=native_operator("choose_experts"),
    sample_inputs={
        "sigmoid, with a bias and groups": partial(_sample_inputs, biased=True, groups=8),
        "sigmoid, with a bias": partial(_sample_inputs, biased=True, groups=1),
        "softmax": partial(_sample_inputs, biased=False, groups=1),
    },
    page="npu_moe_gating_top_k",
    contracts=[
        Contract(
            "the bias has the logits' type",
            lambda c: same_type(c.logits, c.logits if c.bias is None else c.bias),
            lambda c: {"bias": c.bias.half()},
        ),
        Contract(
            "logits have 2 dimensions, and the bias has a value for each expert",
            lambda c: (
                c.logits.dim() == 2 and (c.bias is None or c.bias.shape == c.logits.shape[1:])
            ),
            lambda c: {"bias": c.bias[1:]},
        ),
        Contract(
            f"equal groups of more than 2 experts, in 32s, come to at most {MAX_EXPERTS:,}",
            lambda c: c.groups > 0 and has_fit_groups(c.logits.shape[1], c.groups),
            lambda c: {"groups": 128},
        ),
        Contract(
            "some of the groups are kept, and they hold k experts",
            lambda c: (
                c.kept_groups <= c.groups
                and 0 < c.k <= c.logits.shape[1] // c.groups * c.kept_groups
            ),
            lambda c: {"k": 129},
        ),
    ],
)
