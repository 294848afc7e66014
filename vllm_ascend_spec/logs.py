"""The package's logger, and how a refusal ends `vllm serve`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import TracebackType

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


@contextmanager
def without_traceback() -> Iterator[None]:
    """Has a ValueError from this block printed with no traceback, if it ends vLLM's command."""
    try:
        yield
    except ValueError as error:
        refusal = error  # Python unbinds `error` at the end of this block.
        previous_hook = sys.excepthook

        def report(kind: type, uncaught: BaseException, traceback: TracebackType | None) -> None:
            if uncaught is not refusal:
                return previous_hook(kind, uncaught, traceback)
            logger.debug("The refusal's traceback:", exc_info=refusal)
            print(f"Cannot start. {reason(refusal)}", file=sys.stderr)

        if is_vllm_command():
            sys.excepthook = report
        raise
