"""Runs a check in a child process, which frees the device on exit and can crash on its own.

The child gets the environment in which the user started the command, without the changes that
`check` makes for itself, such as turning on Triton's interpreter. Each child runs one function.
`bench` keeps an engine alive between calls instead: see `tools/bench/engine_process.py`.
"""

import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pkgutil import resolve_name
from typing import Any, TypeVar

Result = TypeVar("Result")
# `tools/main.py` imports this module before anything changes the environment.
_ORIGINAL_ENVIRONMENT = dict(os.environ)


def _set_up_child(environment: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update({"VLLM_LOGGING_LEVEL": "ERROR", "TQDM_DISABLE": "1"} | environment)
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.dup2(sys.stderr.fileno(), 1)  # standard output is for the results


def _fresh_process() -> ProcessPoolExecutor:
    """Returns an executor with one new process, which has the user's original environment."""
    return ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), _set_up_child, (_ORIGINAL_ENVIRONMENT,)
    )


def run_isolated(function: Callable[..., Result], *args: Any) -> Result:
    """Returns the result of `function(*args)` in a new process, or raises its error."""
    with _fresh_process() as process:
        return process.submit(_call_by_name, _name_of(function), args).result()


@contextmanager
def forking_from(modules: list[str]) -> Iterator[Callable[..., Any]]:
    """Yields a function like `run_isolated` whose processes are forked from one parent.

    The parent imports `modules` once, since importing takes most of an engine's start-up time.
    """
    with _fresh_process() as parent:
        yield lambda function, *args: parent.submit(
            _call_in_fork, modules, _name_of(function), args
        ).result()


def _name_of(function: Callable[..., Any]) -> str:
    # A function is sent by name, so that the child imports nothing before its environment is set.
    return f"{function.__module__}:{function.__name__}"


def _call_by_name(name: str, args: tuple[Any, ...]) -> Any:
    try:
        return resolve_name(name)(*args)
    except ValueError as error:
        # pydantic's ValidationError cannot be pickled, which would hide its message.
        raise ValueError(str(error)) from None


def _call_in_fork(modules: list[str], name: str, args: tuple[Any, ...]) -> Any:
    for module in (*modules, name):
        resolve_name(module)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(_call_by_name, name, args).result()
