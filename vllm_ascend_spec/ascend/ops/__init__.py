"""The operators and kernels of the Ascend back end.

operators/ has what models are built from, and verify/ has rejection sampling. fallbacks/ replaces
the Triton kernels of vLLM's model runner, and lookup/ has our Triton kernels for n-gram and suffix
decoding. Each is a `Kernel` of kernel.py, which picks a body by the device and by the set of
kernels that choice.py has settled on. forms.py lists the jobs that can be done in two ways.
"""
