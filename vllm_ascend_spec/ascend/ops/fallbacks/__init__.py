"""Stand-ins for the Triton kernels of vLLM's runner: one file a family, with its trials."""
