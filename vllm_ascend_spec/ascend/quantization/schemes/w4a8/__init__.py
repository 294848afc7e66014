"""W4A8: experts with int4 weights and int8 activations."""
