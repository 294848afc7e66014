"""Runs an engine in a process of its own, so that the next one finds the device empty."""

import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pkgutil import resolve_name
from typing import Any, TypeVar

Result = TypeVar("Result")
_AT_START = dict(os.environ)


def _prepare(environment: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update({"VLLM_LOGGING_LEVEL": "ERROR", "TQDM_DISABLE": "1"} | environment)
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.dup2(sys.stderr.fileno(), 1)  # standard output is for the results


def _fresh_process() -> ProcessPoolExecutor:
    """With the environment that the command was started in."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare, (_AT_START,))


def run_isolated(function: Callable[..., Result], *args: Any) -> Result:
    with _fresh_process() as process:
        return process.submit(_call, _name_of(function), args).result()


@contextmanager
def forking_from(modules: list[str]) -> Iterator[Callable[..., Any]]:
    """Gives a `run_isolated` that imports `modules` only once, as that takes most of the time."""
    with _fresh_process() as parent:
        yield lambda function, *args: parent.submit(
            _fork, modules, _name_of(function), args
        ).result()


def _name_of(function: Callable[..., Any]) -> str:
    # By name, so that nothing is imported before the environment is in place.
    return f"{function.__module__}:{function.__name__}"


def _call(name: str, args: tuple[Any, ...]) -> Any:
    try:
        return resolve_name(name)(*args)
    except ValueError as error:  # pydantic's cannot be pickled, which would hide its message
        raise ValueError(str(error)) from None


def _fork(modules: list[str], name: str, args: tuple[Any, ...]) -> Any:
    for module in (*modules, name):
        resolve_name(module)
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(_call, name, args).result()
