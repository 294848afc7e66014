"""Verification, and stand-ins for the Triton kernels of vLLM's runner."""
