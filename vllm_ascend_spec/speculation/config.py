"""How much say our scheduler has over the draft length, and puts it in place.

The scheduler's name carries the choice to the engine and the workers. No other field would do:
vLLM's own methods refuse `speculator_options`, and vllm-ascend refuses a stranger's key in
`additional_config`.
"""

from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any

from vllm_ascend_spec import environment
from vllm_ascend_spec.speculation.lookup.predicted_tokens import looks_up_too, most_passes

STEERING_ROUTE = "/v1/speculation"  # --api-key guards what is under /v1
_SCHEDULERS = "vllm_ascend_spec.speculation.scheduler.scheduler."
PLAIN_SCHEDULER = _SCHEDULERS + "PlainScheduler"  # without speculation


class Control(Enum):
    TUNES = _SCHEDULERS + "SpeculationScheduler"
    STEERED = _SCHEDULERS + "SteeredScheduler"  # as CAPS, with graphs for any lower ceiling
    CAPS = _SCHEDULERS + "FixedLengthScheduler"  # the ceiling, unless a request asks for less
    COUNTS = _SCHEDULERS + "CountingScheduler"  # schedules just what vLLM's would


# Why the length must not change -> whether that holds for a VllmConfig.
Hazards = Mapping[str, Callable[[Any], Any]]

SEVERAL_SCHEDULERS: Hazards = {
    "each rank of an external launcher has a scheduler of its own": lambda c: (
        c.parallel_config.distributed_executor_backend == "external_launcher"
    ),
}


def first_hazard(hazards: Hazards, vllm_config: Any) -> str | None:
    return next((reason for reason, holds in hazards.items() if holds(vllm_config)), None)


def control_of(vllm_config: Any) -> Control | None:
    """None where the scheduler is not ours."""
    chosen = vllm_config.scheduler_config.scheduler_cls
    return next((control for control in Control if control.value == chosen), None)


def changes_length(vllm_config: Any) -> bool:
    """For a whole batch, so that each length needs graphs."""
    return control_of(vllm_config) in (Control.TUNES, Control.STEERED)


def take_control(vllm_config: Any, adaptive: bool, hazard: str | None) -> None:
    fixed = Control.STEERED if environment.steering() else Control.CAPS
    control = Control.COUNTS if hazard else Control.TUNES if adaptive else fixed
    vllm_config.scheduler_config.scheduler_cls = control.value


def describe_length(vllm_config: Any, hazard: str | None) -> str:
    bound = "up to" if control_of(vllm_config) is Control.TUNES else "exactly"
    length = f"{bound} {vllm_config.num_speculative_tokens} drafts a step"
    if looks_up_too(vllm_config):
        length += f" by lookup, or {most_passes(vllm_config)} by the drafter"
    return f"{length}, with no tuning and no per-request cap: {hazard}" if hazard else length
