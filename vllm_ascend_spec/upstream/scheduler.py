"""Patches how vLLM finds the class of its scheduler."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def choose_scheduler_late(
    applies_to: Callable[[str | type | None], bool],
    choose: Callable[["VllmConfig", type], type],
) -> None:
    """Has the engine build `choose(vllm_config, configured_class)` as its scheduler, wherever
    `applies_to(scheduler_cls)` holds.

    vllm-ascend writes the name of its own scheduler into `scheduler_cls` each time that it checks a
    config, and reads that name back later, so ours cannot take its place there.
    """
    from vllm.config import SchedulerConfig

    original = SchedulerConfig.get_scheduler_cls

    @functools.wraps(original)
    def get_scheduler_cls(self: SchedulerConfig) -> Callable[..., Any]:
        configured = original(self)
        if not applies_to(self.scheduler_cls):
            return configured

        # The choice needs the whole config, which arrives only with the constructor's arguments.
        def build(vllm_config: "VllmConfig", **kwargs: Any) -> Any:
            return choose(vllm_config, configured)(vllm_config=vllm_config, **kwargs)

        return build

    SchedulerConfig.get_scheduler_cls = get_scheduler_cls
