"""Torch fallbacks for the Triton kernels of vLLM's model runner.

Each file covers one family of kernels. A fallback takes the arguments of what it replaces, works on
the whole batch, and never waits for the device. Its sample inputs follow it: the parity tests and
the `check` command run them to compare it with its reference.

A *slot* is a request's index in vLLM's `RequestState`, which is what `idx_mapping` holds. A *row*
is one token of the flattened batch, or one row of its logits.
"""
