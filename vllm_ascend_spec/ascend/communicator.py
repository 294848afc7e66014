"""Carries tokens to the experts of all data-parallel ranks, and their outputs back."""

from typing import Any

import torch
from torch import Tensor
from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase


def _padded(x: Tensor, rows: int) -> Tensor:
    """Returns `x` with zeros appended, up to `rows` rows."""
    return x if len(x) == rows else torch.cat([x, x.new_zeros(rows - len(x), *x.shape[1:])])


class Communicator(DeviceCommunicatorBase):
    """Exchanges tokens by all-gather and reduce-scatter. vLLM's base class silently exchanges none.

    Each rank's part is padded to the largest, because only collectives of equal sizes exist on
    every distributed backend. In a graph the parts are already equal.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.use_all2all:
            self.all2all_manager: Any = AgRsAll2AllManager(self.cpu_group)

    def dispatch_router_logits(self, *args: Any, **kwargs: Any) -> Any:
        return self.all2all_manager.dispatch_router_logits(*args, **kwargs)

    def combine(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.all2all_manager.combine(*args, **kwargs)

    def all_gatherv(self, parts: list[Tensor], dim: int, sizes: list[int]) -> list[Tensor]:
        """Gathers each tensor of `parts` along dimension 0. Rank `r` has `sizes[r]` rows."""
        rows = max(sizes)
        gathered = [self.all_gather(_padded(part, rows).contiguous(), dim) for part in parts]
        if min(sizes) == rows:
            return gathered
        return [
            torch.cat([whole.narrow(0, rank * rows, size) for rank, size in enumerate(sizes)])
            for whole in gathered
        ]

    def reduce_scatterv(self, whole: Tensor, dim: int, sizes: list[int]) -> Tensor:
        """Sums `whole` over the ranks, and returns this rank's rows. Rank `r` gets `sizes[r]`."""
        rows = max(sizes)
        if min(sizes) < rows:
            whole = torch.cat([_padded(part, rows) for part in whole.split(sizes)])
        return self.reduce_scatter(whole, dim)[: sizes[self.rank_in_group]]
