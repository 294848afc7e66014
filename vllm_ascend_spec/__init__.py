"""Speculative decoding for vLLM on Ascend NPUs. vLLM enters through `plugin.py`."""
