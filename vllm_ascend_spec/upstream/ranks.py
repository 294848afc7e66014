"""Patches the exchange that data-parallel ranks make before each forward pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from vllm_ascend_spec.upstream.attributes import temporarily

if TYPE_CHECKING:
    from torch import Tensor


@contextmanager
def added_to_dp_exchange(
    values: Sequence[int], receive: Callable[[list[list[int]]], None]
) -> Iterator[None]:
    """Sends `values` inside the first all-reduce between the ranks' hosts that the block makes.

    `receive` is given every rank's values as soon as they arrive. It is never called if the block
    makes no such all-reduce.

    vLLM's exchange has no room for a plugin's values, and a second one would add its latency to
    every step, even on the nodes where vllm-ascend has saved the first.
    """
    import torch
    from vllm.distributed import get_dp_group

    group = get_dp_group()
    all_reduce = group.cpu_all_reduce_

    def all_reduce_both(theirs: "Tensor") -> "Tensor":
        group.cpu_all_reduce_ = all_reduce
        ours = theirs.new_zeros(group.world_size, len(values))
        ours.numpy()[group.rank_in_group] = values
        both = all_reduce(torch.cat([theirs.flatten(), ours.flatten()]))
        summed, votes = both.split([theirs.numel(), ours.numel()])
        receive(votes.view_as(ours).tolist())
        return theirs.copy_(summed.view_as(theirs))

    with temporarily(group, cpu_all_reduce_=all_reduce_both):
        yield
