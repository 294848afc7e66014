"""The fused operators. Each file defines one `Operator` (see operator.py) of its own name."""
