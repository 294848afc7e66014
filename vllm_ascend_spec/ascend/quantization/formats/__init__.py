"""One file for each way in which a checkpoint describes its quantization."""
