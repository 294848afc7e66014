"""Stacks our scheduler on one that vllm-ascend has chosen, such as a decode node's.

The config keeps the platform's name for it. Its balance scheduler needs none of this, because that
replaces vLLM's `Scheduler`, which ours subclasses.
"""

from vllm.config import VllmConfig

from vllm_ascend_spec import upstream
from vllm_ascend_spec.speculation.config import length_control

# Every scheduler in these modules calls each of vLLM's methods that ours overrides.
_STACKABLE = (
    "vllm_ascend.core.batch_job_aware_scheduler.",
    "vllm_ascend.core.decoder_append_prefill_scheduler.",
    "vllm_ascend.core.dyntra_lb_scheduler.",
    "vllm_ascend.core.recompute_scheduler.",
    "vllm_ascend.core.short_request_first_scheduler.",
)


def can_stack_on(scheduler_cls: str | type | None) -> bool:
    return isinstance(scheduler_cls, str) and scheduler_cls.startswith(_STACKABLE)


def install() -> None:
    upstream.choose_scheduler_late(can_stack_on, _stacked)


def _stacked(config: VllmConfig, theirs: type) -> type:
    if length_control(config) is None:
        return theirs
    # This binds vLLM's `Scheduler`, so it must wait until the platform has replaced that.
    from vllm_ascend_spec.speculation.scheduler.scheduler import SpeculationMixin

    return type(f"{theirs.__name__}WithSpeculation", (SpeculationMixin, theirs), {})
