"""Patches the executor, through which an engine reaches its workers."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm.v1.executor import Executor


@functools.cache
def before_the_scheduler_is_built(consult: Callable[["Executor"], None]) -> None:
    """Calls `consult` in the engine's process, once the workers have loaded the model.

    vLLM gives a scheduler no way to the workers, and what they report at start-up has no field for
    a plugin.
    """
    from vllm.v1.executor import Executor

    original = Executor.initialize_from_config

    @functools.wraps(original)
    def initialize_from_config(self: Executor, *args: Any, **kwargs: Any) -> None:
        consult(self)
        original(self, *args, **kwargs)

    Executor.initialize_from_config = initialize_from_config


@functools.cache
def after_the_workers_warm_up(consult: Callable[["Executor"], None]) -> None:
    """Calls `consult` in the engine's process, once the workers have captured their graphs and
    before the scheduler is built. The reason is that of `before_the_scheduler_is_built`."""
    from vllm.v1.executor import Executor

    original = Executor.compile_or_warm_up_model

    @functools.wraps(original)
    def compile_or_warm_up_model(self: Executor) -> Any:
        compilation_times = original(self)
        consult(self)
        return compilation_times

    Executor.compile_or_warm_up_model = compile_or_warm_up_model
