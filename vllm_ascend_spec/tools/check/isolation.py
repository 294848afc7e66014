"""Runs a check in a child process, so that a crash or a hang fails only that check."""

from collections.abc import Callable
from typing import Any, TypeVar

from vllm_ascend_spec.tools.engine_process import EngineFailure, EngineProcess, Launch

Result = TypeVar("Result")


def run_isolated(
    launch: Launch, deadline_seconds: float, function: Callable[..., Result], *args: Any
) -> Result:
    """Returns `function(*args)` from a new process. An error comes without its traceback."""
    try:
        with EngineProcess(launch, deadline_seconds) as process:
            return process.run(lambda _: function(*args))
    except EngineFailure as failure:
        raise RuntimeError(failure.reason) from None
