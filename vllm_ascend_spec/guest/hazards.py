"""The configurations in which a guest cannot show that a changing draft length is safe.

Everything here follows from the configuration alone. models.py and options.py hold the tables for
architectures and for `--additional-config`, and docs/guest-length.md has the sources.
"""

from collections.abc import Callable, Mapping

from vllm.config import VllmConfig
from vllm.platforms import current_platform

from vllm_ascend_spec import detection
from vllm_ascend_spec.guest import models, options
from vllm_ascend_spec.guest.schedulers import can_stack_on
from vllm_ascend_spec.speculation.catalog import LOSSLESS_RULES
from vllm_ascend_spec.speculation.scheduler.agreement import ranks_share_experts
from vllm_ascend_spec.speculation.scheduler.names import (
    SEVERAL_SCHEDULERS,
    has_several_schedulers,
    is_foreign_scheduler,
)
from vllm_ascend_spec.upstream import releases

# The model runner of each of these workers is vLLM's own, or a subclass of it.
KNOWN_WORKERS = {"vllm.v1.worker.gpu_worker.Worker", "vllm_ascend.worker.worker.NPUWorker"}

# A reason, in words -> a test of whether it holds for a configuration.
Reasons = Mapping[str, Callable[[VllmConfig], object]]


def has_known_worker(config: VllmConfig) -> bool:
    return config.parallel_config.worker_cls in KNOWN_WORKERS


_HAZARDS_ON_ANY_PLATFORM: Reasons = {
    "ranks that join or fail would miss the vote on the length": lambda c: (
        c.parallel_config.enable_elastic_ep
        or (c.parallel_config.enable_fault_tolerance and ranks_share_experts(c))
    ),
    SEVERAL_SCHEDULERS: has_several_schedulers,
    "adaptive verification chooses the length": lambda c: (
        c.speculative_config.enable_adaptive_verification
    ),
    "the target drafts for itself, in rows that are laid out for one length": lambda c: (
        c.speculative_config.method in releases.SELF_DRAFTING_METHODS
    ),
    "under this rejection_sample_method, replies depend on the length": lambda c: (
        c.speculative_config.rejection_sample_method not in LOSSLESS_RULES
    ),
    "a changing length is untried under pipeline or context parallelism": lambda c: (
        c.parallel_config.pipeline_parallel_size > 1
        or c.parallel_config.decode_context_parallel_size > 1
        or c.parallel_config.prefill_context_parallel_size > 1
    ),
    "a changing length is untried on this platform's worker": lambda c: (
        not has_known_worker(c) or current_platform.is_rocm()
    ),
}

_HAZARDS_ON_VLLM_ASCEND: Reasons = {
    "a changing length is untried with --use-replayssm, which has kernels of its own": lambda c: (
        c.cache_config.use_replayssm
    ),
    "a changing length is untried with HiSparse, which keeps the KV cache on the host": lambda c: (
        c.attention_config.hisparse_config is not None
    ),
    "under sequence parallelism, this model misreads a step of one token": lambda c: (
        c.parallel_config.use_sequence_parallel_moe
        and c.model_config.architecture in models.MISREAD_A_LONE_TOKEN
    ),
}

_HAZARDS_ELSEWHERE: Reasons = {
    "data-parallel ranks share the model's experts, which is tried only on vllm-ascend": (
        ranks_share_experts
    ),
    "the model keeps a recurrent state, whose kernels we probe only on vllm-ascend": lambda c: (
        models.is_recurrent(c.model_config)
    ),
    "a changing length is untried under this platform's sequence parallelism": lambda c: (
        c.parallel_config.use_sequence_parallel_moe
    ),
    models.UNREAD_CODE: lambda c: models.has_own_code(c.model_config),
}


def first_that_holds(reasons: Reasons, config: VllmConfig) -> str | None:
    return next((reason for reason, holds in reasons.items() if holds(config)), None)


def reason_to_fix_length(config: VllmConfig) -> str | None:
    """Returns why the draft length must not change, or None if it may.

    For a model with a recurrent state, the probe at start-up may yet find a reason.
    """
    if reason := first_that_holds(_HAZARDS_ON_ANY_PLATFORM, config):
        return reason
    if detection.platform_name() != detection.VLLM_ASCEND:
        return first_that_holds(_HAZARDS_ELSEWHERE, config)
    return (
        models.hazard_on_vllm_ascend(config.model_config)
        or first_that_holds(_HAZARDS_ON_VLLM_ASCEND, config)
        or options.hazard(config.additional_config)
    )


def reason_to_stand_aside(config: VllmConfig) -> str | None:
    """Returns why our scheduler must not replace the one that is configured, or None if it may."""
    scheduler = config.scheduler_config.scheduler_cls
    speculator = config.speculative_config.speculator_config
    if is_foreign_scheduler(scheduler) and not can_stack_on(scheduler):
        return f"the scheduler is {getattr(scheduler, '__name__', scheduler)}"
    if not speculator.proposes_draft_tokens or not config.num_scheduled_spec_tokens:
        return "this engine verifies no drafts"
    return None
