"""Runs an engine in a process of its own, so that the next one finds the device empty."""

import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pkgutil import resolve_name
from typing import Any, TypeVar

Result = TypeVar("Result")
_AT_START = dict(os.environ)


def _prepare(environment: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update({"VLLM_LOGGING_LEVEL": "ERROR", "TQDM_DISABLE": "1"} | environment)
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.dup2(sys.stderr.fileno(), 1)  # standard output is for the results


def run_isolated(function: Callable[..., Result], *args: Any) -> Result:
    """With the environment that the command was started in."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, _prepare, (_AT_START,)) as pool:
        return pool.submit(_call, f"{function.__module__}:{function.__name__}", args).result()


def _call(name: str, args: tuple[Any, ...]) -> Any:
    # By name, so that nothing is imported before the environment is in place.
    return resolve_name(name)(*args)
