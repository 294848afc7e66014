"""HCCL's process groups, over gloo.

On NPUs, ranks that disagree on a collective hang or read garbage. Here torch compares each call's
kind, shapes and number among the ranks, in a replay too, and a rank that is left waiting gives up.
"""

import os
from datetime import timedelta

import torch.distributed as dist
from torch._C._distributed_c10d import Backend

from tests.support.vendor_engine import PATIENCE


def install():
    create = dist.new_group

    def new_group(ranks=None, timeout=None, backend=None, pg_options=None, **options):
        timeout = timedelta(seconds=float(os.environ.get(PATIENCE, 60)))
        level, is_alone = dist.get_debug_level(), len(ranks or range(dist.get_world_size())) == 1
        dist.set_debug_level(level if is_alone else dist.DebugLevel.DETAIL)
        try:
            return create(ranks, timeout, backend, **options)
        finally:
            dist.set_debug_level(level)

    dist.new_group = new_group
    # Only the fused operators that communicate read this name, and they have no formulas.
    Backend.get_hccl_comm_name = lambda backend, rank: f"gloo {id(backend)}"
