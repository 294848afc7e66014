"""Leaves out the reach in `upstream` that the variable LEFT_OUT names."""

import os
from contextlib import nullcontext

from vllm_ascend_spec import upstream
from vllm_ascend_spec.engine.worker import AscendWorker


def leave_out():
    setattr(upstream, os.environ["LEFT_OUT"], lambda *args: nullcontext())


class Worker(AscendWorker):
    def __init__(self, *args, **kwargs):
        leave_out()
        super().__init__(*args, **kwargs)
