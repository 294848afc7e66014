"""Verifies draft tokens against the target's logits, in place of vLLM's rejection sampler.

There are three implementations, which give the same tokens:
- torch_body.py is the definition and the torch fallback. Read it first.
- ascend_body.py launches Triton kernels on an NPU.
- cpu_body.py calls C++ on the CPU back end.
"""

from vllm_ascend_spec.ascend.ops.kernel import Kernel
from vllm_ascend_spec.ascend.ops.verify import cpu_body, torch_body
from vllm_ascend_spec.ascend.ops.verify.batch import Rows, Rule, Sampling, VerifyOutput

__all__ = ["Rows", "Rule", "Sampling", "VerifyOutput", "verify"]


def _in_triton(rows: Rows, sampling: Sampling) -> VerifyOutput:
    from vllm_ascend_spec.ascend.ops.verify import ascend_body

    return ascend_body.verify(rows, sampling)


VERIFICATION = Kernel(
    torch_body.verify, in_triton=_in_triton, on_cpu=cpu_body.verify, title="verification"
)
CUTOFFS = "top-k and top-p"  # the title of the one Triton kernel that the others can do without


def verify(rows: Rows, sampling: Sampling) -> VerifyOutput:
    """Returns each request's accepted draft tokens, followed by one token from the target."""
    return VERIFICATION.body_on(rows.logits.device)(rows, sampling)
