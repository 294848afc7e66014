"""vLLM's platform, worker, runner and sampler, for the NPU and for the host."""
