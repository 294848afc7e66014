"""Has the scheduler forget what held only for the old weights, once the workers have new ones."""

from typing import TYPE_CHECKING, Any

from vllm_ascend_spec.speculation.backend import current_backend

if TYPE_CHECKING:
    from vllm.v1.engine.core import EngineCore

_FLAG = "has_new_weights"
# These calls free the KV cache. `EngineCore.sleep` would reset the prefix cache, but verl skips it.
_FREE_THE_CACHE = ("sleep", "discard")


def announce(runner: object) -> None:
    """Notes in a worker that its target has been given weights."""
    setattr(runner, _FLAG, True)


def _take_announcement(worker: Any) -> bool:
    return vars(worker.model_runner).pop(_FLAG, False)


def after_call(engine: "EngineCore", method: object) -> None:
    """Runs between two steps, after a client has called a method of the workers."""
    if not hasattr(engine, "scheduler"):  # The engine also calls its workers while it starts.
        return
    planner = getattr(engine.scheduler, "planner", None)
    drops_prefixes = current_backend().manages_weights
    if not (drops_prefixes or (planner and planner.adaptive)):
        return
    has_new_weights = any(engine.model_executor.collective_rpc(_take_announcement))
    if has_new_weights and planner:
        planner.forget_acceptance()
    if drops_prefixes and (has_new_weights or method in _FREE_THE_CACHE):
        # A running request keeps its tokens, and its KV cache is computed again.
        engine.reset_prefix_cache(reset_running_requests=True)
