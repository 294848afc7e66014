"""Refuses at start-up, by name, each model and feature that our own device cannot serve."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from vllm import envs

from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.attention.table import kind_of
from vllm_ascend_spec.ascend.families import FAMILIES, SERVED
from vllm_ascend_spec.ascend.limits import (
    BLOCK_SIZES,
    LARGEST_HEAD_SIZE,
    MAX_KV_LEN,
    MAX_LOCAL_EXPERTS,
    ROTARY_BYTES,
)
from vllm_ascend_spec.ascend.ops.operators.choose_experts import groups_fit
from vllm_ascend_spec.ascend.quantization import FORMATS
from vllm_ascend_spec.logs import is_vllm_command
from vllm_ascend_spec.speculation.catalog import HEADS
from vllm_ascend_spec.speculation.methods.mtp.layers import MTP_DRAFTERS

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

_HEAD_SIZES = range(ROTARY_BYTES // 2, LARGEST_HEAD_SIZE + 1, ROTARY_BYTES // 2)

# This maps each refused feature, named as users ask for it, to a test of whether it is on.
REFUSED: dict[str, Callable[["VllmConfig"], object]] = {
    "LoRA (--enable-lora)": lambda c: c.lora_config,
    # It runs no plugin, so none of our checks of a request, and one request could end the engine.
    "the Rust front end (VLLM_USE_RUST_FRONTEND)": lambda c: (
        envs.VLLM_USE_RUST_FRONTEND and is_vllm_command()
    ),
    "a quantized KV cache (--kv-cache-dtype)": lambda c: c.cache_config.cache_dtype != "auto",
    "an extensible KV cache": lambda c: c.cache_config.enable_extensible_kv_cache,
    "KV transfer and offloading (--kv-transfer-config)": lambda c: c.kv_transfer_config,
    "weight offloading (--cpu-offload-gb)": lambda c: (
        c.offload_config.uva.cpu_offload_gb or c.offload_config.prefetch.offload_group_size
    ),
    "context parallelism": lambda c: (
        c.parallel_config.decode_context_parallel_size > 1
        or c.parallel_config.prefill_context_parallel_size > 1
    ),
    "micro-batching (--enable-dbo)": lambda c: c.parallel_config.use_ubatching,
    "batch-sharded sampling": lambda c: c.parallel_config.enable_batch_sharded_sampling,
    "watermarking (--watermark-config)": lambda c: c.watermark_config,
    "another attention backend (--attention-backend)": lambda c: (
        c.attention_config.backend is not None and c.attention_config.backend.name != "CUSTOM"
    ),
    "--model-impl transformers": lambda c: c.model_config.model_impl == "transformers",
    "pooling (--runner pooling)": lambda c: c.model_config.runner_type == "pooling",
    "prompt embeddings (--enable-prompt-embeds)": lambda c: c.model_config.enable_prompt_embeds,
    "float64 noise (--use-fp64-gumbel)": lambda c: c.model_config.use_fp64_gumbel,
    "trace replay (--enable-trace-replay)": lambda c: c.model_config.enable_trace_replay,
    "sampling masks (--return-sampling-mask)": lambda c: c.model_config.return_sampling_mask,
    "another placement of experts (--expert-placement-strategy)": lambda c: (
        c.parallel_config.expert_placement_strategy != "linear"
    ),
    "another exchange between experts (--all2all-backend)": lambda c: (
        c.model_config.is_moe and c.parallel_config.all2all_backend != "allgather_reducescatter"
    ),
    "another kernel for experts (--moe-backend)": lambda c: (
        c.model_config.is_moe and c.kernel_config.moe_backend != "auto"
    ),
    "routed experts in replies (--enable-return-routed-experts)": lambda c: (
        c.aux_output_config.enable_return_routed_experts
    ),
}
# This advice ends the refusal of anything that vllm-ascend may serve.
GUEST_MODE = (
    "If vllm-ascend serves it, install that and leave it the device: we then speculate beside it, "
    "in guest mode (docs/guest.md)."
)


def has_draft_weights(config: "VllmConfig") -> bool:
    """Tells whether there is a drafter with a `ModelConfig` other than the target's."""
    spec = config.speculative_config
    return spec is not None and spec.draft_model_config not in (None, config.model_config)


def check(config: "VllmConfig") -> None:
    """Raises one error that names every problem, since each attempt to start takes a while."""
    problems = [*_problems_of_models(config), *_problems_of_settings(config)]
    # The advice on guest mode is given once, at the end.
    suggests_guest = any(GUEST_MODE in problem for problem in problems)
    lines = [problem.replace(f" {GUEST_MODE}", "") for problem in problems]
    if lines:
        raise ValueError("\n".join(lines + [GUEST_MODE] * suggests_guest))


def _problems_of_models(config: "VllmConfig") -> Iterator[str]:
    target = config.model_config
    models = [(target, target.runner_type == "draft")]
    if has_draft_weights(config):
        drafter = config.speculative_config.draft_model_config
        models.append((drafter, True))
        if drafter.is_moe and not target.is_moe:
            yield (
                f"The drafter {drafter.model} has experts, which vLLM runs only beside a target "
                "that has some. Use a dense drafter."
            )
    for model, is_drafter in models:
        try:
            check_model(model, is_drafter)
        except ValueError as error:
            yield str(error)


def _problems_of_settings(config: "VllmConfig") -> Iterator[str]:
    for feature, is_asked_for in REFUSED.items():
        if is_asked_for(config):
            yield f"vllm-ascend-spec cannot serve {feature}. Start without it. {GUEST_MODE}"
    pipelined = config.speculative_config and config.parallel_config.pipeline_parallel_size > 1
    if pipelined and not config.scheduler_config.async_scheduling:
        yield (
            "Speculation under pipeline parallelism needs asynchronous scheduling: without it, "
            "requests hang. Drop --no-async-scheduling, or use an executor that schedules so."
        )
    if config.cache_config.block_size not in BLOCK_SIZES:
        yield (
            f"--block-size is {config.cache_config.block_size}, but Ascend's attention takes "
            f"{', '.join(map(str, BLOCK_SIZES))}. Leave it out, or use one of those."
        )
    if config.model_config.max_model_len > MAX_KV_LEN:
        yield (
            f"Ascend's attention reads at most {MAX_KV_LEN:,} tokens a request. "
            f"Set --max-model-len {MAX_KV_LEN} or less."
        )


def check_model(model: "ModelConfig", is_drafter: bool) -> None:
    """Refuses an architecture, a format, a dtype or a size that our device cannot run."""
    architecture = model.architectures[0]
    is_head = architecture in HEADS or architecture in MTP_DRAFTERS
    if architecture not in FAMILIES and not (is_drafter and is_head):
        raise ValueError(
            f"vllm-ascend-spec cannot serve {architecture} ({model.model}). It serves {SERVED}. "
            f"{GUEST_MODE}"
        )
    _check_packages(architecture)
    check_quantization(model)
    if model.dtype == torch.float32 and runtime.current().name != "host":
        raise ValueError("Ascend's attention has no float32. Use --dtype bfloat16 or float16.")
    if model.get_head_size() not in (0, *_HEAD_SIZES):  # A model with no attention has 0.
        raise ValueError(
            f"{model.model} has head size {model.get_head_size()}, but Ascend's operators need "
            f"a multiple of {_HEAD_SIZES.step}, at most {LARGEST_HEAD_SIZE}. {GUEST_MODE}"
        )
    if model.is_moe:
        _check_experts(model)
    kind_of(model).check_model(model)


def _check_packages(architecture: str) -> None:
    """Refuses a family that needs a package that is not installed."""
    if architecture in FAMILIES and (need := FAMILIES[architecture].unmet_need):
        raise ValueError(need)


@contextmanager
def naming_missing_packages() -> Iterator[None]:
    """Replaces vLLM's error on inspecting a model by one that names the missing package.

    vLLM imports a model's class before any of our checks, and says only that it failed.
    """
    try:
        yield
    except ValueError as error:
        for architecture in FAMILIES:
            if f"['{architecture}'] failed to be inspected" in str(error):
                _check_packages(architecture)
        raise


def check_quantization(model: "ModelConfig") -> None:
    if model.quantization and model.quantization not in FORMATS:
        raise unserved_format(f"{model.quantization} quantization", model)
    if model.quantization_config:
        raise unserved_format("quantization while loading (--quantization-config)", model)


def unserved_format(what: str, model: "ModelConfig") -> ValueError:
    return ValueError(
        f"vllm-ascend-spec cannot serve {what} ({model.model}). It serves 16-bit weights, and W8A8 "
        f"from ModelSlim or compressed-tensors (docs/quantization.md). {GUEST_MODE}"
    )


def _check_experts(model: "ModelConfig") -> None:
    experts = model.get_num_experts()
    groups = getattr(model.hf_config, "n_group", None) or 1
    if experts > MAX_LOCAL_EXPERTS or not groups_fit(experts, groups):
        raise ValueError(
            f"{model.model} has {experts:,} experts in {groups} group(s), but Ascend's operators "
            f"take at most {MAX_LOCAL_EXPERTS:,}, in at most 64 equal groups of 3 or more. "
            f"{GUEST_MODE}"
        )
