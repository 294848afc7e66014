"""An engine in a process of its own, so that the next one finds the device empty."""

import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

_QUIET = {"VLLM_LOGGING_LEVEL": "ERROR", "VLLM_LOGGING_STREAM": "ext://sys.stderr"}
# A killed engine leaves its locks to Python's resource tracker, which then frees them.
_QUIET |= {"TQDM_DISABLE": "1", "PYTHONWARNINGS": "ignore:resource_tracker"}


class EngineFailure(ValueError):
    pass


def end_process_tree(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in (*root.children(recursive=True), root):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _serve(pipe: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C does
    os.dup2(sys.stderr.fileno(), 1)  # standard output is for the results
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm_ascend_spec.logs import reason
    from vllm_ascend_spec.speculation.settings.sources import VARIABLES
    from vllm_ascend_spec.tools.bench.load import Bench

    for name in VARIABLES:  # or plain decoding would speculate
        os.environ.pop(name, None)
    bench = Bench()
    with suppress(EOFError):
        while True:
            method, args = pipe.recv()
            try:
                pipe.send((True, getattr(bench, method)(*args)))
            except ValueError as error:
                pipe.send((False, reason(error)))
            except Exception:
                pipe.send((False, traceback.format_exc()))


class Engine:
    """Has the methods of `load.Bench`."""

    def __init__(self) -> None:
        for name, value in _QUIET.items():
            os.environ.setdefault(name, value)
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["vllm.entrypoints.llm"])  # most of a start's time
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,))
        self._process.start()
        theirs.close()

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

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *error: Any) -> None:
        assert self._process.pid is not None
        end_process_tree(self._process.pid)
        self._process.join()
