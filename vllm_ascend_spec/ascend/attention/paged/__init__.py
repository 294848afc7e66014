"""Paged attention on a KV cache in the layout that Ascend's operators need."""
