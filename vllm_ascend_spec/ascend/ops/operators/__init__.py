"""The fused operators, one file each. operator.py says what such a file holds."""
