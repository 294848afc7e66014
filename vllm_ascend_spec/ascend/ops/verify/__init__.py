"""Verification: one function with three bodies, which give the same tokens."""

from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.ops import choice
from vllm_ascend_spec.ascend.ops.verify import cpu_body, torch_body
from vllm_ascend_spec.ascend.ops.verify.batch import Rows, Rule, Sampling, VerifyOutput

__all__ = ["Rows", "Rule", "Sampling", "VerifyOutput", "verify"]


def verify(rows: Rows, sampling: Sampling) -> VerifyOutput:
    kernels = choice.current()
    if rows.logits.device.type != runtime.current().torch_type:  # a reference run beside the device
        return torch_body.verify(rows, sampling)
    if kernels is choice.Kernels.CPP:
        return cpu_body.verify(rows, sampling)
    if kernels is choice.Kernels.TRITON:
        from vllm_ascend_spec.ascend.ops.verify import ascend_body  # needs Triton

        return ascend_body.verify(rows, sampling)
    return torch_body.verify(rows, sampling)
