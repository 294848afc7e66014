"""Guest mode: another platform keeps the device and its speculators, and we steer the length.

The platform resolves its configuration as if we were not installed. Only then do we look at the
result, so nothing that we add can make it refuse.
"""

from typing import Any

from vllm_ascend_spec import detection
from vllm_ascend_spec.guest import hazards
from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.speculation.catalog import method_of
from vllm_ascend_spec.speculation.config import describe_length, take_control

_WORKER_EXTENSION = "vllm_ascend_spec.guest.worker.GuestExtension"


def join(vllm_config: Any, adaptive: bool) -> None:
    """Adds what is safe to a resolved configuration, and says what that is."""
    if obstacle := hazards.reason_to_stand_aside(vllm_config):
        outcome = f"standing aside, with no tuning, per-request cap or metrics of ours: {obstacle}"
    else:
        hazard = hazards.reason_to_keep_the_length(vllm_config)
        take_control(vllm_config, adaptive, hazard)
        if hazards.has_known_worker(vllm_config):
            parallel = vllm_config.parallel_config
            theirs = parallel.worker_extension_cls.replace(".", ":")
            parallel.worker_extension_cls = _WORKER_EXTENSION + (theirs and f"+{theirs}")
        outcome = describe_length(vllm_config, hazard)
    pipelined = vllm_config.parallel_config.pipeline_parallel_size > 1
    if pipelined and not vllm_config.scheduler_config.async_scheduling:
        logger.warning("A speculating pipeline can hang in vLLM without --async-scheduling.")
    method = method_of(vllm_config.speculative_config)
    logger.info(
        "vllm-ascend-spec: guest of %s; method %s; %s", detection.landlord(), method, outcome
    )
