"""Versions of vLLM's layers that call our operators."""

# This attribute marks a parameter whose initial value is right if no file has it.
MAY_BE_ABSENT = "may_be_absent"
