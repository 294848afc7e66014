"""Paged attention in Ascend's layout."""
