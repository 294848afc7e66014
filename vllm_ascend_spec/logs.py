"""The package's logger, and the wording of an error for a user."""

import sys
from pathlib import Path

from pydantic import ValidationError
from vllm.logger import init_logger

# vLLM configures only the loggers under its own name.
logger = init_logger("vllm.ascend_spec")


def reason(error: BaseException) -> str:
    """Returns an error's message, without pydantic's dump of the whole configuration."""
    if not isinstance(error, ValidationError):
        return str(error)
    return " ".join(
        ": ".join([*map(str, each["loc"]), each["msg"].removeprefix("Value error, ")])
        for each in error.errors()
    )


def is_vllm_command() -> bool:
    """Tells whether this process is vLLM's own command.

    Otherwise vLLM is a library in someone's program, which decides how to show exceptions.
    """
    return Path(sys.argv[0]).name in ("vllm", "api_server.py")
