"""What the device layer can serve. Anything else is refused by name at start-up."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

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

_HEAD_SIZES = range(ROTARY_BYTES // 2, LARGEST_HEAD_SIZE + 1, ROTARY_BYTES // 2)

# Feature, as users ask for it -> whether a VllmConfig does.
REFUSED: dict[str, Callable[[Any], Any]] = {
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
# For a model or a format that we refuse.
GUEST_MODE = (
    "If vllm-ascend serves it, install that and leave it the device: we then speculate beside it, "
    "in guest mode (docs/guest.md)."
)


def has_draft_weights(config: Any) -> bool:
    spec = config.speculative_config
    return spec is not None and spec.draft_model_config not in (None, config.model_config)


def check(config: Any) -> None:
    """Names every obstacle at once, since each attempt to start takes the user a while."""
    problems = [*_problems_of_models(config), *_problems_of_settings(config)]
    for_a_guest = any(GUEST_MODE in problem for problem in problems)
    lines = [problem.replace(f" {GUEST_MODE}", "") for problem in problems]
    if lines:
        raise ValueError("\n".join(lines + [GUEST_MODE] * for_a_guest))


def _problems_of_models(config: Any) -> Iterator[str]:
    target = config.model_config
    models = [(target, target.runner_type == "draft")]
    if has_draft_weights(config):
        models.append((drafter := config.speculative_config.draft_model_config, True))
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


def _problems_of_settings(config: Any) -> Iterator[str]:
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


def check_model(model: Any, is_drafter: bool) -> None:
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
    if model.get_head_size() not in (0, *_HEAD_SIZES):  # 0: it has no attention
        raise ValueError(
            f"{model.model} has head size {model.get_head_size()}, but Ascend's operators need "
            f"a multiple of {_HEAD_SIZES.step}, at most {LARGEST_HEAD_SIZE}. {GUEST_MODE}"
        )
    if model.is_moe:
        _check_experts(model)
    kind_of(model).check_model(model)


def _check_packages(architecture: str) -> None:
    if architecture in FAMILIES and (need := FAMILIES[architecture].unmet_need):
        raise ValueError(need)


@contextmanager
def naming_missing_packages() -> Iterator[None]:
    """vLLM imports a model's class before any of our checks, and says only that it failed."""
    try:
        yield
    except ValueError as error:
        for architecture in FAMILIES:
            if f"['{architecture}'] failed to be inspected" in str(error):
                _check_packages(architecture)
        raise


def check_quantization(model: Any) -> None:
    if model.quantization and model.quantization not in FORMATS:
        raise unserved_format(f"{model.quantization} quantization", model)
    if model.quantization_config:
        raise unserved_format("quantization while loading (--quantization-config)", model)


def unserved_format(what: str, model: Any) -> ValueError:
    return ValueError(
        f"vllm-ascend-spec cannot serve {what} ({model.model}). It serves 16-bit weights, and W8A8 "
        f"from ModelSlim or compressed-tensors (docs/quantization.md). {GUEST_MODE}"
    )


def _check_experts(model: Any) -> None:
    experts, groups = model.get_num_experts(), getattr(model.hf_config, "n_group", None) or 1
    if experts > MAX_LOCAL_EXPERTS or not groups_fit(experts, groups):
        raise ValueError(
            f"{model.model} has {experts:,} experts in {groups} group(s), but Ascend's operators "
            f"take at most {MAX_LOCAL_EXPERTS:,}, in at most 64 equal groups of 3 or more. "
            f"{GUEST_MODE}"
        )
