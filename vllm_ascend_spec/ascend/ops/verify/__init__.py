"""Verifies draft tokens against the target's logits, in place of vLLM's rejection sampler.

There are three implementations, which give the same tokens:
- torch_body.py is the definition and the torch fallback. Read it first.
- ascend_body.py launches Triton kernels on an NPU.
- cpu_body.py calls C++ on the CPU back end.
"""

from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.ops import choice
from vllm_ascend_spec.ascend.ops.verify import cpu_body, torch_body
from vllm_ascend_spec.ascend.ops.verify.batch import Rows, Rule, Sampling, VerifyOutput

__all__ = ["Rows", "Rule", "Sampling", "VerifyOutput", "verify"]


def verify(rows: Rows, sampling: Sampling) -> VerifyOutput:
    """Returns each request's accepted draft tokens, followed by one token from the target."""
    kernels = choice.current()
    # Tensors that are not on our device belong to a reference run, which uses the definition.
    if rows.logits.device.type != runtime.current().torch_type:
        return torch_body.verify(rows, sampling)
    if kernels is choice.Kernels.CPP:
        return cpu_body.verify(rows, sampling)
    if kernels is choice.Kernels.TRITON:
        from vllm_ascend_spec.ascend.ops.verify import ascend_body  # needs Triton

        return ascend_body.verify(rows, sampling)
    return torch_body.verify(rows, sampling)
