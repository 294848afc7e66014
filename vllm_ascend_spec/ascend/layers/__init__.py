"""Versions of vLLM's layers that call our operators."""
