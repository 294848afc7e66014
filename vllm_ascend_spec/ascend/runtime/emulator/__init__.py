"""The CPU back end, which emulates an NPU's graphs, streams and operator rules."""
