"""LoRA adapters on the target's linear layers. vLLM loads them, and assigns their slots."""
