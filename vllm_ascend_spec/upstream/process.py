"""Patches how vLLM's processes report an error that ends them."""

import logging
import sys
from collections.abc import Callable
from types import TracebackType

_LOGGERS_OF_FAILURES = ("vllm.v1.engine.core", "vllm.v1.executor.multiproc_executor")


def watch_logged_failures(note: Callable[[BaseException], None]) -> None:
    """Calls `note` with each exception that this process logs as an engine's or a worker's error.

    No hook sees why an engine or a worker failed to start, and the server learns only that it did.
    """

    def pass_on(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR and (error := record.exc_info and record.exc_info[1]):
            note(error)
        return True  # As a logging filter, it drops no record.

    for name in _LOGGERS_OF_FAILURES:
        logging.getLogger(name).addFilter(pass_on)


def report_uncaught_errors(report: Callable[[BaseException], bool]) -> None:
    """Gives `report` the error that ends this process. If it returns True, no traceback follows.

    vLLM's command lets any error at start-up reach Python, and has no hook to print it otherwise.
    """
    previous_hook = sys.excepthook

    def hook(kind: type, uncaught: BaseException, traceback: TracebackType | None) -> None:
        if not report(uncaught):
            previous_hook(kind, uncaught, traceback)

    sys.excepthook = hook
