"""Reads the headers of a checkpoint's files, and describes the tensors that a model expects."""
