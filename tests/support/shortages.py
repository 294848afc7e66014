"""A worker whose device runs out of streams or memory as it starts."""

import os

import torch
from vllm.distributed import get_world_group

from vllm_ascend_spec.ascend import limits
from vllm_ascend_spec.ascend.runtime.emulator import graph
from vllm_ascend_spec.ascend.sampler import FusedSampler
from vllm_ascend_spec.ascend.worker import AscendWorker

# It holds "streams" or "memory" and how many graphs' worth there is, or "warm-up" and the most
# requests that can be sampled. Only the last rank is short of them.
VARIABLE = "SHORTAGE"


def _limit_graphs(most):
    allocated = graph._Recorder.allocated

    def allocate(self, call):
        if len(graph._captured) >= most:
            raise torch.OutOfMemoryError("NPU out of memory. Tried to allocate 2.00 MiB")
        allocated(self, call)

    graph._Recorder.allocated = allocate


def _limit_sampling(most):
    sample = FusedSampler.__call__

    def call(self, logits, batch, *args):
        if batch.num_reqs > most and batch.req_ids[0].startswith("_warmup"):
            raise torch.OutOfMemoryError("NPU out of memory. Tried to allocate 5.98 GiB")
        return sample(self, logits, batch, *args)

    FusedSampler.__call__ = call


class Worker(AscendWorker):
    def init_device(self):
        super().init_device()
        if get_world_group().is_last_rank:
            what, amount = os.environ[VARIABLE].split()
            if what == "streams":
                limits.STREAMS = int(amount)
            else:
                (_limit_graphs if what == "memory" else _limit_sampling)(int(amount))
