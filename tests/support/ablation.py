"""Leaves out the reach in `upstream` that the variable LEFT_OUT names."""

import os
from contextlib import nullcontext

import torch

from tests.support import vendor
from vllm_ascend_spec import upstream
from vllm_ascend_spec.ascend.runtime.npu import require_operator_package
from vllm_ascend_spec.ascend.worker import AscendWorker


def leave_out():
    setattr(upstream, os.environ["LEFT_OUT"], lambda *args: nullcontext())


class Worker(AscendWorker):
    def __init__(self, *args, **kwargs):
        leave_out()
        super().__init__(*args, **kwargs)


class WithoutOperators(AscendWorker):
    """Makes an NPU's first call on a machine where that operator has no kernel."""

    def init_device(self):
        vendor.define_operators()
        require_operator_package(torch.device("cpu"))
