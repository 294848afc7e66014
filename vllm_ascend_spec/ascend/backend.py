"""The back end for our own device: an Ascend NPU, or the CPU that emulates one."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from vllm.config import ModelConfig, ParallelConfig, SpeculativeConfig, VllmConfig
from vllm.exceptions import VLLMValidationError

from vllm_ascend_spec import failures, upstream
from vllm_ascend_spec.ascend import models, quantization, refusals, runtime
from vllm_ascend_spec.ascend.attention import table as attention
from vllm_ascend_spec.ascend.attention.latent.kind import register_int8_cache
from vllm_ascend_spec.ascend.checkpoint import accounting
from vllm_ascend_spec.ascend.families import FAMILIES
from vllm_ascend_spec.ascend.graphs.shapes import captures_whole_steps
from vllm_ascend_spec.ascend.graphs.step_model import step_model
from vllm_ascend_spec.ascend.hidden_states import settings as hidden_states
from vllm_ascend_spec.ascend.limits import MAX_DRAFT_TOKENS
from vllm_ascend_spec.ascend.ops import choice, forms
from vllm_ascend_spec.ascend.quantization import rotation
from vllm_ascend_spec.ascend.runtime.emulator.early_exit import CpuEarlyExit
from vllm_ascend_spec.ascend.settings import resolve
from vllm_ascend_spec.ascend.updates.sleep import NEEDS_SLEEP_MODE
from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.speculation.backend import (
    Backend,
    Capabilities,
    CreateSpeculativeConfig,
    EarlyExit,
    LaterStepGraphs,
)
from vllm_ascend_spec.speculation.catalog import Method, Record, config_class_of
from vllm_ascend_spec.speculation.config import reason_for_no_drafter, spec_config
from vllm_ascend_spec.speculation.frontend import requests
from vllm_ascend_spec.speculation.frontend.predictions import WHY_UNUSED
from vllm_ascend_spec.speculation.scheduler import names
from vllm_ascend_spec.speculation.settings import overrides
from vllm_ascend_spec.speculation.tuner.steps import StepModel

if TYPE_CHECKING:
    from transformers import PretrainedConfig
    from vllm.engine.arg_utils import EngineArgs


class AscendBackend(Backend):
    max_draft_tokens = MAX_DRAFT_TOKENS
    runs_block_heads = True
    manages_weights = True

    def install(self) -> None:
        overrides.install(refuses_dropped_keys=True)
        models.register()
        quantization.register()
        register_int8_cache()
        hidden_states.register()
        failures.record_failures()

    def register_method(self, name: str, method: Method) -> None:
        upstream.replace_builtin_method(name, config_class_of(method))

    def create_engine_config(
        self, args: "EngineArgs", create: Callable[[], VllmConfig]
    ) -> VllmConfig:
        if args.data_parallel_size == 1 and args.data_parallel_rank == 0:
            # vllm-ascend's launch scripts give every engine a rank. vLLM refuses one for a lone
            # engine, where it can mean nothing else.
            args.data_parallel_rank = None
        with failures.without_traceback(), refusals.naming_missing_packages():
            config = create()
            accounting.check_target(config)
            forms.pinned()  # A worker would refuse a wrong entry much later.
            captures_graphs = config.compilation_config.cudagraph_mode.has_full_cudagraphs()
            sleeps = config.model_config.enable_sleep_mode
            for change in runtime.current().prepare_process(captures_graphs, sleeps):
                logger.warning(change)
        failures.end_with_the_cause()
        return config

    def create_speculative_config(
        self,
        args: "EngineArgs",
        create: CreateSpeculativeConfig,
        target: ModelConfig,
        parallel: ParallelConfig,
    ) -> SpeculativeConfig | None:
        return resolve.create_speculative_config(args, create, target, parallel)

    def relabel_head(self, record: Record, config: "PretrainedConfig") -> None:
        # Whichever family an EAGLE head is labelled with, its layer is Llama's or Qwen3's. But
        # DeepSeek's label means a head with latent attention, which is then refused by that name.
        label = "".join(config.architectures or ())
        family = label.removeprefix("Eagle3").removeprefix("Eagle")
        if record.heads and family in FAMILIES and not FAMILIES[family].latent:
            of_that_family = (head for head in record.heads if head.endswith(family))
            config.architectures = [next(of_that_family, record.heads[0])]

    def install_front_end(self, config: VllmConfig) -> None:
        upstream.check_sampling_params(requests.check_limits)
        upstream.check_sampling_params(requests.check_cap)
        upstream.check_streamed_input(attention.check_streamed_input)
        upstream.check_media(attention.check_media)
        upstream.check_sleep(_check_sleep)

    def scheduler_class(self, config: VllmConfig) -> str | None:
        if self.reason_to_stand_aside(config):
            return None
        kind = attention.kind_of(config.model_config)
        return kind.speculation_scheduler(config) or names.scheduler_name(config)

    def reason_to_fix_length(self, config: VllmConfig) -> str | None:
        return names.SEVERAL_SCHEDULERS if names.has_several_schedulers(config) else None

    def reason_to_stand_aside(self, config: VllmConfig) -> str | None:
        return f"{hidden_states.METHOD} drafts nothing" if hidden_states.is_on(config) else None

    def finish_config(self, config: VllmConfig) -> None:
        """Nothing is left to do: the worker logs the outcome, once it has chosen its kernels."""

    def capabilities(self, config: VllmConfig) -> Capabilities:
        has_our_kernels = choice.verifies_with_ours()
        if aside := self.reason_to_stand_aside(config):
            return Capabilities(
                no_predictions_reason="guest",  # This label stands for vLLM's own scheduler.
                applies_salts=False,
                no_lookup_reason=aside,
                no_longer_lookup_reason=aside,
                has_our_kernels=has_our_kernels,
                accepts_missing_tokens=True,
            )
        no_lookup_reason = reason_for_no_drafter(config)
        if not has_our_kernels:
            no_lookup_reason = WHY_UNUSED["reference_kernels"]
        return Capabilities(
            no_predictions_reason=None if has_our_kernels else "reference_kernels",
            applies_salts=True,
            no_lookup_reason=no_lookup_reason,
            no_longer_lookup_reason=no_lookup_reason,
            has_our_kernels=has_our_kernels,
            accepts_missing_tokens=True,
            pads_uneven_batches=True,
            captures_drafting=captures_whole_steps(config),
        )

    def step_model(self, config: VllmConfig) -> StepModel:
        return step_model(config)

    def prepare_drafter(self, config: VllmConfig, model: torch.nn.Module) -> None:
        # vLLM builds a block head under a config that has lost the target's quantization, so unlike
        # the other heads it cannot find the target's rotation itself.
        record = spec_config(config).record
        if record is None or not record.one_pass:
            return
        if (matrix := rotation.read(config.model_config, config.quant_config)) is not None:
            model.unrotate_states_by(matrix)  # type: ignore[operator]

    def later_step_graphs(self, config: VllmConfig, device: torch.device) -> LaterStepGraphs | None:
        # This is imported late, because it imports vLLM's runner, which only a worker needs.
        from vllm_ascend_spec.ascend.graphs.later_draft_steps import LaterDraftSteps

        return LaterDraftSteps(config, device) if captures_whole_steps(config) else None

    def early_exit(self) -> EarlyExit | None:
        return CpuEarlyExit() if runtime.current().optimizes_for_cpu else None


def _check_sleep(model: ModelConfig) -> None:
    if not model.enable_sleep_mode:
        raise VLLMValidationError(NEEDS_SLEEP_MODE)
