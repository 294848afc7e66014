"""vLLM's layers, on our operators."""
