"""Imitates an NPU's graphs, streams and operator rules on a CPU."""
