"""Triton kernels for n-gram and suffix decoding on Ascend.

The torch fallbacks in fallbacks/lookup.py and fallbacks/corpus.py define what they compute.

vLLM's own kernels compile for Ascend, but cannot serve there. Its scans launch a program for every
256 tokens of a request, and a grid has at most 65,535 programs. Its suffix kernels fail on the chip
(vllm-ascend 0.35.0rc1, triton_kernel_overrides.py). Ours take every size as a run-time value, so
no batch makes them compile again.
"""

SHORT_KEY = 2  # The tokens in the key of the corpus's second hash table. The first has LONG_KEY.
