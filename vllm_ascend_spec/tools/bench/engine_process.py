"""Keeps an engine in a child process, so that ending the process frees the whole device.

`bench` and benchmarks/ use this to hold several engines at once and call each many times. `check`
runs one function per process, in the user's original environment: see `check/isolation.py`.
"""

import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import psutil

_QUIET_ENVIRONMENT = {
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "TQDM_DISABLE": "1",
    # A killed engine leaves its locks to Python's resource tracker, which frees them and warns.
    "PYTHONWARNINGS": "ignore:resource_tracker",
}


class EngineFailure(ValueError):
    """A call into an `EngineProcess` raised an error, or the process died."""


def end_process_tree(pid: int) -> None:
    """Kills a process and all its descendants, such as an engine's workers."""
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in (*root.children(recursive=True), root):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _serve(pipe: Connection) -> None:
    """The child's main loop: answers each (method, args) with (succeeded, result or message)."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C does
    os.dup2(sys.stderr.fileno(), 1)  # standard output is for the results
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm_ascend_spec.logs import reason
    from vllm_ascend_spec.speculation.settings.sources import VARIABLES
    from vllm_ascend_spec.tools.bench.load import Bench

    # These variables turn speculation on, which would spoil the baseline of plain decoding.
    for name in VARIABLES:
        os.environ.pop(name, None)
    bench = Bench()
    with suppress(EOFError):
        while True:
            method, args = pipe.recv()
            try:
                pipe.send((True, getattr(bench, method)(*args)))
            except ValueError as error:  # bad input, which needs no traceback
                pipe.send((False, reason(error)))
            except Exception:
                pipe.send((False, traceback.format_exc()))


class EngineProcess:
    """A proxy for a `bench.load.Bench` that lives in a child process.

    Each method call runs in the child, and raises `EngineFailure` if it fails there. Leaving the
    `with` block kills the child and its workers.
    """

    def __init__(self) -> None:
        for name, value in _QUIET_ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        context = multiprocessing.get_context("forkserver")
        # Importing vLLM takes most of an engine's start-up time, so the fork server does it once.
        context.set_forkserver_preload(["vllm.entrypoints.llm"])
        self._pipe, child_pipe = context.Pipe()
        self._process = context.Process(target=_serve, args=(child_pipe,))
        self._process.start()
        child_pipe.close()

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            try:
                self._pipe.send((method, args))
                succeeded, value = self._pipe.recv()
            except (EOFError, ConnectionError):
                succeeded, value = False, "An engine was ended from outside. Is memory short?"
            if not succeeded:
                raise EngineFailure(value)
            return value

        return call

    def __enter__(self) -> "EngineProcess":
        return self

    def __exit__(self, *error: Any) -> None:
        assert self._process.pid is not None
        end_process_tree(self._process.pid)
        self._process.join()
