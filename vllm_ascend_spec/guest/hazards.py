"""The configurations in which a guest cannot show that a changing draft length is safe.

docs/guest.md has the sources.
"""

from collections.abc import Callable, Mapping
from typing import Any

from vllm.config import ModelConfig, VllmConfig
from vllm.platforms import current_platform

from vllm_ascend_spec import detection
from vllm_ascend_spec.guest.schedulers import can_stack_on
from vllm_ascend_spec.speculation.catalog import LOSSLESS_RULES
from vllm_ascend_spec.speculation.scheduler.names import (
    SEVERAL_SCHEDULERS,
    has_several_schedulers,
    is_foreign_scheduler,
)
from vllm_ascend_spec.upstream import releases

# The model runner of each of these workers is vLLM's own, or a subclass of it.
KNOWN_WORKERS = {"vllm.v1.worker.gpu_worker.Worker", "vllm_ascend.worker.worker.NPUWorker"}
# These modules hold a platform's code for particular models, which often assumes that every
# request has the largest number of draft tokens.
_SPECIALISED_MODELS = ("vllm.models.", "vllm_ascend.")
# Options of vllm-ascend that do not bear on a step's shape. A dotted name is a nested one.
_HARMLESS_OPTIONS = (
    "ascend_compilation_config.",
    "ascend_fusion_config.",
    "ascend_log_path",
    "ascend_warmup_config.",
    "enable_cpu_binding",
    "multistream_overlap_shared_expert",
    "npu_op_timeout_seconds",
    "recompute_scheduler_enable",
    "refresh",
    "scheduler_config.batch_job_sched_config.",
    "scheduler_config.decoder_append_prefill_enable",
    "scheduler_config.dyntra_lb_config.",
    "scheduler_config.recompute_scheduler_enable",
    "scheduler_config.short_request_first_config.",
    "weight_nz_mode",
)
# This option is not harmless, although the rest of its group is.
_STATIC_KERNELS = "ascend_compilation_config.enable_static_kernel"


def has_known_worker(config: VllmConfig) -> bool:
    return config.parallel_config.worker_cls in KNOWN_WORKERS


def _has_specialised_code(model: ModelConfig) -> bool:
    entry = model.registry.models.get(model.architecture)
    module = getattr(entry, "module_name", None) or getattr(entry, "model_cls", type).__module__
    return module.startswith(_SPECIALISED_MODELS)


# A reason why the draft length must not change -> a test of whether it holds for a configuration.
_HAZARDS_ON_ANY_PLATFORM: Mapping[str, Callable[[VllmConfig], object]] = {
    "data-parallel ranks share the model's experts, and must make the same passes": lambda c: (
        c.parallel_config.data_parallel_size > 1 and c.model_config.is_moe
    ),
    SEVERAL_SCHEDULERS: has_several_schedulers,
    "the model keeps a recurrent state, which a shorter draft can corrupt": lambda c: (
        c.model_config.is_hybrid or c.model_config.is_attention_free
    ),
    "adaptive verification chooses the length": lambda c: (
        c.speculative_config.enable_adaptive_verification
    ),
    "the target drafts for itself, in rows that are laid out for one length": lambda c: (
        c.speculative_config.method in releases.SELF_DRAFTING_METHODS
    ),
    "under this rejection_sample_method, replies depend on the length": lambda c: (
        c.speculative_config.rejection_sample_method not in LOSSLESS_RULES
    ),
    "a changing length is untried under pipeline, context or sequence parallelism": lambda c: (
        c.parallel_config.pipeline_parallel_size > 1
        or c.parallel_config.decode_context_parallel_size > 1
        or c.parallel_config.prefill_context_parallel_size > 1
        or c.parallel_config.use_sequence_parallel_moe
    ),
    "a changing length is untried on this platform's worker": lambda c: (
        not has_known_worker(c) or current_platform.is_rocm()
    ),
    "the platform has code of its own for this model, which may assume one length": lambda c: (
        _has_specialised_code(c.model_config)
    ),
}


def _options_in_use(options: Mapping[str, Any], prefix: str = "") -> list[str]:
    """Returns the dotted names of the options that are set to a true value."""
    names = []
    for key, value in options.items():
        if isinstance(value, Mapping):
            names += _options_in_use(value, f"{prefix}{key}.")
        elif value:
            names.append(prefix + key)
    return names


def _hazard_on_vllm_ascend(config: VllmConfig) -> str | None:
    if config.model_config.use_mla:
        return "its graphs for latent attention (MLA) assume one length"
    for name in _options_in_use(config.additional_config):
        if name == _STATIC_KERNELS or not name.startswith(_HARMLESS_OPTIONS):
            return f"a changing length is untried with {name} in --additional-config"
    return None


def reason_to_fix_length(config: VllmConfig) -> str | None:
    """Returns why the draft length must not change, or None if it may."""
    reason = next(
        (reason for reason, holds in _HAZARDS_ON_ANY_PLATFORM.items() if holds(config)), None
    )
    if reason is None and detection.platform_name() == detection.VLLM_ASCEND:
        return _hazard_on_vllm_ascend(config)
    return reason


def reason_to_stand_aside(config: VllmConfig) -> str | None:
    """Returns why our scheduler must not replace the one that is configured, or None if it may."""
    scheduler = config.scheduler_config.scheduler_cls
    speculator = config.speculative_config.speculator_config
    if is_foreign_scheduler(scheduler) and not can_stack_on(scheduler):
        return f"the scheduler is {getattr(scheduler, '__name__', scheduler)}"
    if not speculator.proposes_draft_tokens or not config.num_scheduled_spec_tokens:
        return "this engine verifies no drafts"
    return None
