"""Chooses the draft length. It imports neither vLLM nor torch, so a simulation can drive it."""
