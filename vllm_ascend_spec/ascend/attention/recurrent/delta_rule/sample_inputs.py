"""Sample inputs that cover every case of the gated delta rule."""

import torch
from torch import Tensor

from vllm_ascend_spec.ascend.attention.recurrent.delta_rule.batch import Batch

_MAX_DRAFT_TOKENS = 3
_RING = 6
_KEY_HEADS = 1
_VALUE_HEADS = 2


def random_rows(count: int, groups: int, heads: int, key_size: int, value_size: int) -> Tensor:
    """Returns `count` rows for `groups` key heads and `heads` value heads."""
    queries_and_keys = torch.nn.functional.normalize(
        torch.randn(count, 2 * groups, key_size) + 0.5, dim=2
    )
    # The decays range from almost 0 to far below the -1 that npu_chunk_gated_delta_rule allows.
    decays = -torch.exp(3 * torch.randn(count, heads) - 3)
    parts = (queries_and_keys.flatten(1), torch.randn(count, heads * value_size), decays)
    return torch.cat([*parts, torch.rand(count, heads)], dim=1)


def mixed_batch(where: torch.device, size: int = 128) -> tuple[Tensor, Tensor, Tensor, Batch]:
    """Returns the arguments of `delta_rule`, with the same values on any device."""
    torch.manual_seed(0)
    spans = [
        [3, 0, 4, 1, 11, 3],  # new draft tokens after accepted ones
        [1, 4, 1, 1, 7, 2],  # a row of plain decoding
        [0, 5, 0, 0, 0, 0],  # padding
        [2, 6, 70, 70, 0, 0],  # the first chunk of a prompt
        [4, 76, 5, 5, 2, 1],  # a later chunk of a prompt
    ]
    rows, recent = random_rows(82 + 5 * _RING, _KEY_HEADS, _VALUE_HEADS, size, size).split(
        [82, 5 * _RING]
    )
    states = torch.randn(5, _VALUE_HEADS, size, size)
    states[2] = torch.nan  # the slot's previous request may have left anything
    batch = Batch(
        spans=torch.tensor(spans).int().to(where),
        most_rows=[4, 4, 4, 70, 5],
        max_k=_MAX_DRAFT_TOKENS,
    )
    return rows.to(where), recent.view(5, _RING, -1).to(where), states.to(where), batch
