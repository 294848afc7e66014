"""Ends a failed start of `vllm serve` with its cause, whichever process found it.

A refusal in the server's own process needs no traceback. An engine or a worker logs its failure,
and the tracebacks of the processes above it would then bury that.
"""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from multiprocessing import parent_process
from pathlib import Path
from typing import NoReturn

import torch

from vllm_ascend_spec import upstream
from vllm_ascend_spec.logs import is_vllm_command, logger, reason

# This names the file for the first failure. The engine's and the workers' processes inherit it.
_VARIABLE = "_ASCEND_SPEC_FAILURE_FILE"
_EXPLAINED = "-explained"  # A second file, whose name ends so, marks a failure from `end_start`.
_OUT_OF_MEMORY_REMEDY = (
    "Lower --gpu-memory-utilization, --max-num-batched-tokens or --max-num-seqs, or split the "
    "model over more devices."
)


def _print_cause(cause: str, uncaught: BaseException) -> None:
    logger.debug("The server's own traceback:", exc_info=uncaught)
    print(f"Cannot start. {cause}", file=sys.stderr)


@contextmanager
def without_traceback() -> Iterator[None]:
    """Has a ValueError from this block printed with no traceback, if it ends vLLM's command."""
    try:
        yield
    except ValueError as error:
        refusal = error  # Python unbinds `error` at the end of this block.

        def report(uncaught: BaseException) -> bool:
            if uncaught is refusal:
                _print_cause(reason(refusal), uncaught)
            return uncaught is refusal

        if is_vllm_command():
            upstream.report_uncaught_errors(report)
        raise


def _is_explained() -> bool:
    """Tells whether any process of this start has called `end_start`."""
    return _VARIABLE in os.environ and os.path.exists(os.environ[_VARIABLE] + _EXPLAINED)


def end_start(message: str, ends_process: bool) -> NoReturn:
    """Ends a worker's start. The message names cause and remedy, so no traceback need follow.

    A worker whose peers wait for it must end its process, since the engine is waiting for them.
    """
    error = RuntimeError(message)
    _note_failure(error)
    if path := os.environ.get(_VARIABLE):
        with suppress(OSError):
            Path(path + _EXPLAINED).touch()
    if not ends_process:
        raise error from None
    if not _is_explained():  # No server on this machine will print it.
        logger.error("%s", message)
    raise SystemExit(1)


def _note_failure(error: BaseException) -> bool:
    """Writes the error to the file, if it is the first. Returns whether it should be logged."""
    if path := os.environ.get(_VARIABLE):
        words = [reason(error) or type(error).__name__, *getattr(error, "__notes__", ())]
        if isinstance(error, torch.OutOfMemoryError | MemoryError):
            words.append(_OUT_OF_MEMORY_REMEDY)
        # The first failure is the cause of the rest. The folder does not exist on another
        # machine, or once the engine has started.
        with suppress(OSError), open(path, "x") as file:
            file.write(" ".join(" ".join(words).split()))  # torch's errors have many lines.
    return not _is_explained()


@cache
def record_failures() -> None:
    """Starts to record the failures that vLLM logs. Every process calls this."""
    upstream.watch_logged_failures(_note_failure)
    # An engine in the command's own process leaves the error to that, which prints the cause.
    upstream.end_engine_quietly(lambda: _is_explained() and parent_process() is not None)


@cache
def end_with_the_cause() -> None:
    """Has an uncaught exception print the recorded failure, if any, instead of a traceback.

    The server's own process calls this before it starts an engine.
    """
    if not is_vllm_command() or _VARIABLE in os.environ:
        return
    folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    os.environ[_VARIABLE] = os.path.join(folder.name, "failure")

    def report(uncaught: BaseException) -> bool:
        if not (noted := Path(folder.name, "failure")).exists():
            return False
        _print_cause(noted.read_text(), uncaught)
        return True

    upstream.report_uncaught_errors(report)


def stop_recording() -> None:
    """Removes the file and its folder. A running engine also logs errors that end only one call."""
    if path := os.environ.get(_VARIABLE):
        with suppress(OSError):
            Path(path).unlink(missing_ok=True)
            Path(path).parent.rmdir()
