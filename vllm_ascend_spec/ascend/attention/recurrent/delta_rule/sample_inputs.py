"""A batch that has every case of the gated delta rule."""

import torch
from torch import Tensor

from vllm_ascend_spec.ascend.attention.recurrent.delta_rule.batch import Batch

_DRAFTS, _RING, _GROUPS, _HEADS = 3, 6, 1, 2


def random_rows(count: int, groups: int, heads: int, key_size: int, value_size: int) -> Tensor:
    units = torch.nn.functional.normalize(torch.randn(count, 2 * groups, key_size) + 0.5, dim=2)
    # Decays from next to none to far past the -1 that npu_chunk_gated_delta_rule allows.
    decays = -torch.exp(3 * torch.randn(count, heads) - 3)
    parts = (units.flatten(1), torch.randn(count, heads * value_size), decays)
    return torch.cat([*parts, torch.rand(count, heads)], dim=1)


def mixed_batch(where: torch.device, size: int = 128) -> tuple[Tensor, Tensor, Tensor, Batch]:
    """Drafts after accepted ones, a plain row, padding, and a first and a later chunk of a prompt.
    The same on any device."""
    torch.manual_seed(0)
    spans = [
        [3, 0, 4, 1, 11, 3],
        [1, 4, 1, 1, 7, 2],
        [0, 5, 0, 0, 0, 0],
        [2, 6, 70, 70, 0, 0],
        [4, 76, 5, 5, 2, 1],
    ]
    rows, recent = random_rows(82 + 5 * _RING, _GROUPS, _HEADS, size, size).split([82, 5 * _RING])
    states = torch.randn(5, _HEADS, size, size)
    states[2] = torch.nan  # what the slot's last owner may have left
    batch = Batch(torch.tensor(spans).int().to(where), [4, 4, 4, 70, 5], _DRAFTS)
    return rows.to(where), recent.view(5, _RING, -1).to(where), states.to(where), batch
