"""What a worker tries on its device before it loads the weights. `check` runs the same trials.

kernels.py compares each Triton kernel with its torch body, and gives up those that fail. forms.py
chooses between the two forms of each job in ops/forms.py. All ranks must come to the same result,
since each samples for itself, and two implementations may round differently.
"""

from typing import TypeVar

import torch
from vllm.distributed import get_world_group

Report = TypeVar("Report")
_LONGEST_CAUSE = 400  # characters kept from the end of an error's text


def from_all_ranks(own: Report) -> list[Report]:
    """Returns every rank's report, in the order of the ranks."""
    if not torch.distributed.is_initialized():  # as in `check`
        return [own]
    world = get_world_group()
    reports = [own] * world.world_size
    if world.world_size > 1:
        torch.distributed.all_gather_object(reports, own, world.cpu_group)
    return reports


def cause_of(error: Exception) -> str:
    """Returns the error in one line. A compiler's text is long, and ends with what went wrong."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[-_LONGEST_CAUSE:]}"
