"""N-gram's and suffix's kernels in Triton, for Ascend. bookkeeping/ has their definitions.

vLLM's own lower, but would not serve. Its scans take a program for every 256 tokens of a request,
and a grid has at most 65,535. Its suffix kernels fail on the chip (vllm-ascend 0.35.0rc1,
triton_kernel_overrides.py). Ours take every size as a value, so no batch compiles them again.
"""
