"""Lets the ranks of an engine compare what each has found at start-up."""

from typing import TYPE_CHECKING, TypeVar

import torch

if TYPE_CHECKING:
    from vllm.distributed import GroupCoordinator

Report = TypeVar("Report")


def from_all_ranks(own: Report, group: "GroupCoordinator | None" = None) -> list[Report]:
    """Returns the report of each rank of the group, or else of the world, in the ranks' order."""
    from vllm.distributed import get_world_group

    if not torch.distributed.is_initialized():  # as in `check`
        return [own]
    group = group or get_world_group()
    reports = [own] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(reports, own, group.cpu_group)
    return reports
