"""Keeps an engine in a child process, which can crash alone and frees the whole device at its end.

`bench`, `check`, the tests and the benchmarks all use this. It imports vLLM only in the child.
"""

import atexit
import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, Self

import cloudpickle
import psutil

# `launch(function, *args)` starts a process that calls the function, and returns the process.
Launch = Callable[..., BaseProcess]

_QUIET_ENVIRONMENT = {
    "VLLM_LOGGING_LEVEL": "ERROR",
    "TQDM_DISABLE": "1",
    # A killed engine leaves its locks to Python's resource tracker, which frees them and warns.
    "PYTHONWARNINGS": "ignore:resource_tracker",
}
_DIED = "An engine crashed, or was ended from outside. Is memory short?"


@dataclass(eq=False)
class EngineFailure(ValueError):
    """A call into an `EngineProcess` raised an error, or the process died or hung."""

    reason: str
    traceback: str = ""
    is_unexpected: bool = False  # The error was no ValueError, so bad input does not explain it.

    def __str__(self) -> str:
        return self.traceback if self.is_unexpected else self.reason


class EngineProcess:
    """A child process that holds one object, such as an `LLM`, and runs functions beside it.

    The functions may be closures. A call that fails raises `EngineFailure`, and so does one that
    takes over `deadline_seconds`. Leaving the `with` block kills the child and its workers.
    """

    def __init__(self, launch: Launch, deadline_seconds: float | None = None) -> None:
        self._deadline_seconds = deadline_seconds
        self._pipe, child_pipe = multiprocessing.Pipe()
        with child_pipe:
            self._process = launch(_serve, child_pipe)
        assert self._process.pid is not None
        self.pid = self._process.pid
        # Python waits for its children as it exits, and this one ignores Ctrl-C.
        atexit.register(self.close)

    def hold(self, build: Callable[..., object], /, *args: Any) -> None:
        """Has the child keep the result of `build(*args)`."""
        self._call(lambda _: build(*args), keeps_result=True)

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Returns `function(held, ...)`, where `held` is what the child keeps, or else None."""
        return self._call(lambda held: function(held, *args, **kwargs), keeps_result=False)

    def _call(self, function: Callable[[Any], Any], keeps_result: bool) -> Any:
        try:
            self._pipe.send_bytes(cloudpickle.dumps((function, keeps_result)))
            # A dead child's workers may keep the pipe open, so the process is watched too.
            if not wait([self._pipe, self._process.sentinel], self._deadline_seconds):
                self.close()
                raise EngineFailure(
                    f"A process hung, and was ended after {self._deadline_seconds} s."
                )
            if not self._pipe.poll():
                raise EngineFailure(_DIED)
            result, failure = cloudpickle.loads(self._pipe.recv_bytes())
        except (EOFError, ConnectionError):
            raise EngineFailure(_DIED) from None
        if failure:
            raise EngineFailure(*failure)
        return result

    def close(self) -> None:
        atexit.unregister(self.close)
        if self._process.is_alive():
            end_process_tree(self.pid)
        self._process.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _serve(pipe: Connection) -> None:
    """The child's main loop. It answers each call with a result or the fields of a failure."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C does.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    held = None
    with suppress(EOFError):
        while message := pipe.recv_bytes():
            try:
                function, keeps_result = cloudpickle.loads(message)
                result = function(held)
                if keeps_result:
                    held, result = result, None
                answer = cloudpickle.dumps((result, None))
            except BaseException as error:
                answer = cloudpickle.dumps((None, _describe(error)))
            pipe.send_bytes(answer)


def _describe(error: BaseException) -> tuple[str, str, bool]:
    """Returns the fields of an `EngineFailure`. Not every error can be pickled itself."""
    from vllm_ascend_spec.logs import reason

    printed = "".join(traceback.format_exception(error))
    return reason(error) or type(error).__name__, printed, not isinstance(error, ValueError)


def end_process_tree(pid: int) -> None:
    """Kills a process and all its descendants, such as an engine's workers."""
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in (*root.children(recursive=True), root):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def launcher(environment: Mapping[str, str], preload: Sequence[str] = ()) -> Launch:
    """Returns how a command starts its children: quiet, and with `environment` as theirs.

    Importing takes most of an engine's start-up time. So if `preload` names modules, the children
    are forked from a server that imports them once. A program has only one such server, which keeps
    the modules and the environment of its first child.
    """

    def launch(function: Callable[..., None], *args: Any) -> BaseProcess:
        context: Any = multiprocessing.get_context("forkserver" if preload else "spawn")
        if preload:
            context.set_forkserver_preload(list(preload))
        process = context.Process(target=function, args=args)
        with _to_be_inherited(_QUIET_ENVIRONMENT | dict(environment)):
            process.start()
        return process

    return launch


@contextmanager
def _to_be_inherited(environment: Mapping[str, str]) -> Iterator[None]:
    """Swaps the environment, and sends standard output to standard error, until the block ends.

    multiprocessing has an argument for neither. A command's standard output is for its results.
    """
    own_environment, own_output = dict(os.environ), os.dup(1)
    try:
        os.environ.clear()
        os.environ.update(environment)
        os.dup2(2, 1)
        yield
    finally:
        os.dup2(own_output, 1)
        os.close(own_output)
        os.environ.clear()
        os.environ.update(own_environment)
