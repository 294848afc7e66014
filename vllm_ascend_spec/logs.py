"""The package's logger, and how a refusal ends `vllm serve`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from vllm.logger import init_logger

# vLLM configures only the loggers under its own name.
logger = init_logger("vllm.ascend_spec")


def reason(error: BaseException) -> str:
    """Without pydantic's dump of the whole configuration."""
    if not isinstance(error, ValidationError):
        return str(error)
    return " ".join(
        ": ".join([*map(str, each["loc"]), each["msg"].removeprefix("Value error, ")])
        for each in error.errors()
    )


def is_vllm_command() -> bool:
    """Otherwise vLLM is a library in someone's program, whose exceptions are theirs to show."""
    return Path(sys.argv[0]).name in ("vllm", "api_server.py")


@contextmanager
def refusing_plainly() -> Iterator[None]:
    """A ValueError that goes on to end the server is printed with no traceback."""
    try:
        yield
    except ValueError as error:
        refusal, usual = error, sys.excepthook

        def report(kind: type, uncaught: BaseException, traceback: Any) -> None:
            if uncaught is not refusal:
                return usual(kind, uncaught, traceback)
            logger.debug("The refusal's traceback:", exc_info=refusal)
            print(f"Cannot start. {reason(refusal)}", file=sys.stderr)

        if is_vllm_command():
            sys.excepthook = report
        raise
