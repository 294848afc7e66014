"""Ends a failed start of `vllm serve` with its cause, whichever process found it.

vLLM logs the cause in that process. The tracebacks of the processes above it then bury it.
"""

import logging
import os
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import TracebackType

import torch

from vllm_ascend_spec.logs import is_vllm_command, logger, reason

# This names the file for the first failure. The engine's and the workers' processes inherit it.
_VARIABLE = "_ASCEND_SPEC_FAILURE_FILE"
_LOGGERS_OF_FAILURES = ("vllm.v1.engine.core", "vllm.v1.executor.multiproc_executor")
_OUT_OF_MEMORY_REMEDY = (
    "Lower --gpu-memory-utilization, --max-num-batched-tokens or --max-num-seqs, or split the "
    "model over more devices."
)


def _note_failure(record: logging.LogRecord) -> bool:
    """Writes the first logged exception to the file. As a logging filter, it drops no record."""
    error = record.exc_info and record.exc_info[1]
    path = os.environ.get(_VARIABLE)
    if error and path and record.levelno >= logging.ERROR:
        words = [reason(error) or type(error).__name__, *getattr(error, "__notes__", ())]
        if isinstance(error, torch.OutOfMemoryError | MemoryError):
            words.append(_OUT_OF_MEMORY_REMEDY)
        # The first failure is the cause of the rest. The folder does not exist on another
        # machine, or once the engine has started.
        with suppress(OSError), open(path, "x") as file:
            file.write(" ".join(" ".join(words).split()))  # torch's errors have many lines.
    return True


def record_failures() -> None:
    """Starts to record the failures that vLLM logs. Every process calls this."""
    for name in _LOGGERS_OF_FAILURES:
        logging.getLogger(name).addFilter(_note_failure)


@cache
def end_with_the_cause() -> None:
    """Has an uncaught exception print the recorded failure, if any, instead of a traceback.

    The server's own process calls this before it starts an engine.
    """
    if not is_vllm_command() or _VARIABLE in os.environ:
        return
    folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    previous_hook = sys.excepthook
    os.environ[_VARIABLE] = os.path.join(folder.name, "failure")

    def report(kind: type, uncaught: BaseException, traceback: TracebackType | None) -> None:
        if not (noted := Path(folder.name, "failure")).exists():
            return previous_hook(kind, uncaught, traceback)
        logger.debug("The server's own traceback:", exc_info=uncaught)
        print(f"Cannot start. {noted.read_text()}", file=sys.stderr)

    sys.excepthook = report


def stop_recording() -> None:
    """Removes the file and its folder. A running engine also logs errors that end only one call."""
    if path := os.environ.get(_VARIABLE):
        with suppress(OSError):
            Path(path).unlink(missing_ok=True)
            Path(path).parent.rmdir()
