"""The package's logger."""

from vllm.logger import init_logger

# vLLM configures only the loggers under its own name.
logger = init_logger("vllm.ascend_spec")
