"""Patches how vLLM's processes report an error that ends them."""

import functools
import logging
import sys
from collections.abc import Callable
from types import TracebackType
from typing import Any

_LOGGERS_OF_FAILURES = ("vllm.v1.engine.core", "vllm.v1.executor.multiproc_executor")


def watch_logged_failures(note: Callable[[BaseException], bool]) -> None:
    """Calls `note` with each exception that this process logs as an engine's or a worker's error.
    The log keeps it only if `note` returns True.

    No hook sees why an engine or a worker failed to start, and the server learns only that it did.
    """

    def pass_on(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.ERROR and (error := record.exc_info and record.exc_info[1]):
            return note(error)
        return True

    for name in _LOGGERS_OF_FAILURES:
        logging.getLogger(name).addFilter(pass_on)


def end_engine_quietly(is_explained: Callable[[], bool]) -> None:
    """Ends an engine's process with no traceback, if its start fails and `is_explained` says so.

    vLLM raises the error again after it has logged it, and `multiprocessing` then prints it.
    """
    from vllm.v1.executor import Executor

    def quietly(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def method(*args: Any, **kwargs: Any) -> Any:
            try:
                return original(*args, **kwargs)
            except Exception:
                if is_explained():
                    raise SystemExit(1) from None
                raise

        return method

    for name in ("determine_available_memory", "compile_or_warm_up_model"):
        setattr(Executor, name, quietly(getattr(Executor, name)))


def report_uncaught_errors(report: Callable[[BaseException], bool]) -> None:
    """Gives `report` the error that ends this process. If it returns True, no traceback follows.

    vLLM's command lets any error at start-up reach Python, and has no hook to print it otherwise.
    """
    previous_hook = sys.excepthook

    def hook(kind: type, uncaught: BaseException, traceback: TracebackType | None) -> None:
        if not report(uncaught):
            previous_hook(kind, uncaught, traceback)

    sys.excepthook = hook
