"""W8A8: int8 weights and int8 activations."""
