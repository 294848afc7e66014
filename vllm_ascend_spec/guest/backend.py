"""The back end for vllm-ascend, CUDA and any other platform that holds the device.

The platform resolves its configuration as if we were not installed. Only then do we look at the
result, so nothing that we add can make it refuse.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from vllm import envs
from vllm.config import ModelConfig, ParallelConfig, SpeculativeConfig, VllmConfig
from vllm.config.compilation import decode_cudagraph_capture_shapes
from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

from vllm_ascend_spec import detection, upstream
from vllm_ascend_spec.guest import copies, hazards, recurrent_probe, schedulers, settings
from vllm_ascend_spec.guest.drafters.refusals import vocabulary_problems
from vllm_ascend_spec.logs import is_vllm_command, logger
from vllm_ascend_spec.speculation.backend import Backend, Capabilities, CreateSpeculativeConfig
from vllm_ascend_spec.speculation.catalog import GUEST_PREFIX, Method, Record, config_class_of
from vllm_ascend_spec.speculation.config import (
    LengthControl,
    changes_length,
    length_control,
    spec_config,
)
from vllm_ascend_spec.speculation.frontend import requests
from vllm_ascend_spec.speculation.scheduler.agreement import ranks_share_experts
from vllm_ascend_spec.speculation.scheduler.lengths import coarser_capture_shapes
from vllm_ascend_spec.speculation.scheduler.names import scheduler_name
from vllm_ascend_spec.speculation.scheduler.step_shapes import EvenGraphShapes, RunnerTraits
from vllm_ascend_spec.speculation.settings import overrides
from vllm_ascend_spec.speculation.settings.refusal import independent_check, raise_first
from vllm_ascend_spec.speculation.tuner.steps import StepModel

if TYPE_CHECKING:
    from transformers import PretrainedConfig
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.worker.gpu_worker import Worker

_WORKER_EXTENSION = "vllm_ascend_spec.guest.worker.GuestExtension"


def _workers_set_length(config: VllmConfig) -> bool:
    """Under `LengthControl.FIXED` too, where they keep it at the ceiling with no vote."""
    has_a_say = length_control(config) not in (None, LengthControl.COUNTED)
    return has_a_say and ranks_share_experts(config)


class GuestBackend(Backend):
    max_draft_tokens = sys.maxsize  # The platform applies its own limit.
    runs_block_heads = False

    def install(self) -> None:
        overrides.install(refuses_dropped_keys=False)
        schedulers.install()
        upstream.before_the_scheduler_is_built(recurrent_probe.follow_the_workers)

    def register_method(self, name: str, method: Method) -> None:
        if method.record.drafts_for_a_guest:
            register_speculative_method(GUEST_PREFIX + name, config_class_of(method))

    def create_engine_config(
        self, args: "EngineArgs", create: Callable[[], VllmConfig]
    ) -> VllmConfig:
        return create()

    def create_speculative_config(
        self,
        args: "EngineArgs",
        create: CreateSpeculativeConfig,
        target: ModelConfig,
        parallel: ParallelConfig,
    ) -> SpeculativeConfig | None:
        return settings.create_speculative_config(args, create, target, parallel)

    def relabel_head(self, record: Record, config: "PretrainedConfig") -> None:
        """The platform builds heads from vLLM's classes, by the labels that they have."""

    def install_front_end(self, config: VllmConfig) -> None:
        if hazards.has_known_worker(config):
            upstream.check_sampling_params(requests.check_limits)
        if config.speculative_config is not None:  # Otherwise the key means nothing here.
            upstream.check_sampling_params(requests.check_cap)
        if envs.VLLM_USE_RUST_FRONTEND and is_vllm_command():
            logger.warning_once(
                "vLLM's Rust front end runs no plugin, so requests are not held to the limits of "
                "docs/requests.md, and there are no ascend_spec metrics and no steering. Unset "
                "VLLM_USE_RUST_FRONTEND to have them."
            )

    def scheduler_class(self, config: VllmConfig) -> str | None:
        if hazards.reason_to_stand_aside(config):
            return None
        theirs = config.scheduler_config.scheduler_cls
        return theirs if schedulers.can_stack_on(theirs) else scheduler_name(config)

    def reason_to_fix_length(self, config: VllmConfig) -> str | None:
        return hazards.reason_to_fix_length(config)

    def reason_to_stand_aside(self, config: VllmConfig) -> str | None:
        return hazards.reason_to_stand_aside(config)

    def pending_probe(self, config: VllmConfig) -> str | None:
        is_needed = recurrent_probe.is_needed(config)
        return "the recurrent kernels pass a probe at start-up" if is_needed else None

    def vocabulary_problems(self, config: VllmConfig) -> list[str]:
        return list(vocabulary_problems(config))

    def finish_config(self, config: VllmConfig) -> None:
        """Extends the workers where that is safe, and logs what we have added."""
        with independent_check():
            copies.add_sources(config)
        raise_first(vocabulary_problems(config))
        ours, parallel = spec_config(config), config.parallel_config
        if obstacle := hazards.reason_to_stand_aside(config):
            outcome = (
                f"standing aside, with no tuning, per-request cap or metrics of ours: {obstacle}"
            )
        else:
            outcome = ours.describe_length()
            if hazards.has_known_worker(config):
                ours = replace(ours, users_worker_extension=parallel.worker_extension_cls)
                ours.store_in(config.speculative_config)
                parallel.worker_extension_cls = _WORKER_EXTENSION
        if parallel.pipeline_parallel_size > 1 and not config.scheduler_config.async_scheduling:
            logger.warning("A speculating pipeline can hang in vLLM without --async-scheduling.")
        platform = detection.platform_name()
        logger.info("vllm-ascend-spec: guest of %s; method %s; %s", platform, ours.method, outcome)

    def capabilities(self, config: VllmConfig) -> Capabilities:
        no_longer_lookup_reason = copies.reason_for_no_longer_lookup(config)
        return Capabilities(
            no_predictions_reason=copies.obstacle(config),
            applies_salts=hazards.has_known_worker(config),
            no_lookup_reason=copies.reason_for_no_lookup(config),
            no_longer_lookup_reason=no_longer_lookup_reason,
            max_rows=None if no_longer_lookup_reason else copies.max_rows(config),
            workers_set_length=_workers_set_length(config),
        )

    def step_model(self, config: VllmConfig) -> StepModel:
        record = spec_config(config).record
        return EvenGraphShapes(
            config,
            # A method of the platform that we do not know most likely has a KV cache.
            RunnerTraits(
                keeps_kv_cache=record is None or record.needs_forward_for_kv_cache,
                workers_set_length=_workers_set_length(config),
            ),
            coarser_capture_shapes(config)
            if changes_length(config)
            else decode_cudagraph_capture_shapes,
            # A step outside the platform's graphs is too slow to be worth trying.
            stays_on_graphs=True,
        )

    def reason_not_to_time(self, worker: "Worker") -> str | None:
        runner = worker.model_runner
        # It is off with LoRA, and where tensor parallelism is finer than the model's own.
        if not getattr(runner, "supports_v2_triton_warmup", lambda: True)():
            return "vllm-ascend runs no made-up requests under this configuration"
        if getattr(runner.model, "_expert_offload_manager", None):
            return "vllm-ascend would choose the experts to offload by made-up requests"
        return None

    def prepare_drafter(self, config: VllmConfig, model: torch.nn.Module) -> None:
        """The platform's layers need nothing from us."""

    def later_step_graphs(self, config: VllmConfig, device: torch.device) -> None:
        return None
