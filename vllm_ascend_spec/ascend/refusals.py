"""Refuses at start-up, by name, each model and feature that our own device cannot serve."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import TYPE_CHECKING

import torch
from vllm import envs

from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.attention.latent.kind import INT8
from vllm_ascend_spec.ascend.attention.latent.sharing import is_sparse
from vllm_ascend_spec.ascend.attention.table import kind_of
from vllm_ascend_spec.ascend.families import FAMILIES, GUEST_MODE, SERVED
from vllm_ascend_spec.ascend.hidden_states import settings as hidden_states
from vllm_ascend_spec.ascend.limits import (
    BLOCK_SIZES,
    LARGEST_HEAD_SIZE,
    MAX_KV_LEN,
    MAX_LOCAL_EXPERTS,
    ROTARY_BYTES,
)
from vllm_ascend_spec.ascend.ops.operators.choose_experts import groups_fit
from vllm_ascend_spec.ascend.quantization import FORMATS
from vllm_ascend_spec.ascend.transfer import settings as transfer
from vllm_ascend_spec.logs import is_vllm_command
from vllm_ascend_spec.speculation.catalog import HEADS
from vllm_ascend_spec.speculation.methods.mtp.layers import MTP_DRAFTERS
from vllm_ascend_spec.speculation.settings.refusal import Refusal, collect, problems_in, raise_first

if TYPE_CHECKING:
    from vllm.config import ModelConfig, VllmConfig

_HEAD_SIZES = range(ROTARY_BYTES // 2, LARGEST_HEAD_SIZE + 1, ROTARY_BYTES // 2)

# This maps each refused feature, named as users ask for it, to a test of whether it is on.
REFUSED: dict[str, Callable[["VllmConfig"], object]] = {
    "fully sharded LoRA (--fully-sharded-loras)": lambda c: (
        c.lora_config and c.lora_config.fully_sharded_loras
    ),
    "LoRA on embeddings (--enable-lora-embedding-modules)": lambda c: (
        c.lora_config and c.lora_config.enable_embedding_modules
    ),
    "LoRA in another dtype than the model's (--lora-dtype)": lambda c: (
        c.lora_config and c.lora_config.lora_dtype != c.model_config.dtype
    ),
    # It runs no plugin, so none of our checks of a request, and one request could end the engine.
    "the Rust front end (VLLM_USE_RUST_FRONTEND)": lambda c: (
        envs.VLLM_USE_RUST_FRONTEND and is_vllm_command()
    ),
    "a quantized KV cache (--kv-cache-dtype), other than int8 for sparse attention": lambda c: (
        c.cache_config.cache_dtype != "auto" and not _has_int8_latents(c)
    ),
    "an indexer's cache (indexer_kv_dtype) that is neither bf16 nor int8": lambda c: (
        is_sparse(c.model_config.hf_text_config)
        and c.attention_config.indexer_kv_dtype not in ("auto", "bf16", INT8)
    ),
    "a KV cache in host memory (hisparse_config)": lambda c: c.attention_config.hisparse_config,
    "an extensible KV cache": lambda c: c.cache_config.enable_extensible_kv_cache,
    "KV offloading (--kv-offloading-size)": lambda c: c.cache_config.kv_offloading_size,
    "vLLM's engines for weight transfer (--weight-transfer-config)": lambda c: (
        c.weight_transfer_config
    ),
    "another way to sleep (sleep_mode_backend, --checkpoint-prepare-on-startup)": lambda c: (
        c.model_config.sleep_mode_backend != "cumem" or c.model_config.checkpoint_prepare_on_startup
    ),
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
_SERVED_FORMATS = (
    "It serves 16-bit weights, W8A8 from ModelSlim or compressed-tensors, and ModelSlim's W4A8 "
    f"experts with a scale for each channel (docs/quantization.md). {GUEST_MODE}"
)

_DRAFTER_WITH_EXPERTS: Refusal["VllmConfig"] = Refusal(
    when=lambda c: (
        has_draft_weights(c)
        and c.speculative_config.draft_model_config.is_moe
        and not c.model_config.is_moe
    ),
    cause=lambda c: (
        f"The drafter {c.speculative_config.draft_model_config.model} has experts, which vLLM runs "
        "only beside a target that has some."
    ),
    remedy="Use a dense drafter.",
)
_SETTING_REFUSALS: list[Refusal["VllmConfig"]] = [
    *(
        Refusal(
            is_on, f"vllm-ascend-spec cannot serve {feature}.", f"Start without it. {GUEST_MODE}"
        )
        for feature, is_on in REFUSED.items()
    ),
    Refusal(
        when=lambda c: (
            c.speculative_config
            and c.parallel_config.pipeline_parallel_size > 1
            and not c.scheduler_config.async_scheduling
        ),
        cause=(
            "Speculation under pipeline parallelism needs asynchronous scheduling: without it, "
            "requests hang."
        ),
        remedy="Drop --no-async-scheduling, or use an executor that schedules so.",
    ),
    Refusal(
        when=lambda c: c.cache_config.block_size not in BLOCK_SIZES,
        cause=lambda c: (
            f"--block-size is {c.cache_config.block_size}, but Ascend's attention takes "
            f"{', '.join(map(str, BLOCK_SIZES))}."
        ),
        remedy="Leave it out, or use one of those.",
    ),
    Refusal(
        when=lambda c: c.model_config.max_model_len > MAX_KV_LEN,
        cause=f"Ascend's attention reads at most {MAX_KV_LEN:,} tokens a request.",
        remedy=f"Set --max-model-len {MAX_KV_LEN} or less.",
    ),
]

_UNKNOWN_FAMILY: Refusal["ModelConfig"] = Refusal(
    when=lambda m: m.architectures[0] not in FAMILIES,
    cause=lambda m: _cannot_serve(m.architectures[0], m),
    remedy=f"It serves {SERVED}. {GUEST_MODE}",
)
_FORMAT_REFUSALS: list[Refusal["ModelConfig"]] = [
    Refusal(
        when=lambda m: m.quantization and m.quantization not in FORMATS,
        cause=lambda m: _cannot_serve(f"{m.quantization} quantization", m),
        remedy=_SERVED_FORMATS,
    ),
    Refusal(
        when=lambda m: m.quantization_config,
        cause=lambda m: _cannot_serve("quantization while loading (--quantization-config)", m),
        remedy=_SERVED_FORMATS,
    ),
]
_MODEL_REFUSALS: list[Refusal["ModelConfig"]] = [
    *_FORMAT_REFUSALS,
    Refusal(
        when=lambda m: m.dtype == torch.float32 and runtime.current().name != "host",
        cause="Ascend's attention has no float32.",
        remedy="Use --dtype bfloat16 or float16.",
    ),
    Refusal(
        # The size is 0 with no attention. Latent attention has checks of its own.
        when=lambda m: not m.is_deepseek_mla and m.get_head_size() not in (0, *_HEAD_SIZES),
        cause=lambda m: (
            f"{m.model} has head size {m.get_head_size()}, but Ascend's operators need "
            f"a multiple of {_HEAD_SIZES.step}, at most {LARGEST_HEAD_SIZE}."
        ),
        remedy=GUEST_MODE,
    ),
    Refusal(
        when=lambda m: m.is_moe and not _experts_fit(m),
        cause=lambda m: (
            f"{m.model} has {m.get_num_experts():,} experts in {_expert_groups(m)} group(s), but "
            f"Ascend's operators take at most {MAX_LOCAL_EXPERTS:,}, in at most 64 equal groups of "
            "3 or more."
        ),
        remedy=GUEST_MODE,
    ),
]


def has_draft_weights(config: "VllmConfig") -> bool:
    """Tells whether there is a drafter with a `ModelConfig` other than the target's."""
    spec = config.speculative_config
    if spec is None or hidden_states.is_on(config):
        return False
    return spec.draft_model_config not in (None, config.model_config)


def check(config: "VllmConfig") -> None:
    """Raises one error that names every problem, since each attempt to start takes a while."""
    if collect(problems(config, per_model=None)):
        return
    lines, advice = without_advice(list(problems(config, per_model=1)))
    if lines:
        raise ValueError("\n".join(lines + advice))


def without_advice(found: list[str]) -> tuple[list[str], list[str]]:
    """Takes the advice on guest mode out of the problems, so that it can be given once."""
    advice = [GUEST_MODE] if any(GUEST_MODE in problem for problem in found) else []
    return [problem.replace(f" {GUEST_MODE}", "") for problem in found], advice


def problems(config: "VllmConfig", per_model: int | None) -> Iterator[str]:
    """Yields the first `per_model` problems of each model, and every problem of the settings."""
    yield from problems_in(config, [_DRAFTER_WITH_EXPERTS])
    target = config.model_config
    yield from islice(model_problems(target, is_drafter=target.runner_type == "draft"), per_model)
    if has_draft_weights(config):
        drafter = config.speculative_config.draft_model_config
        yield from islice(model_problems(drafter, is_drafter=True), per_model)
    yield from problems_in(config, _SETTING_REFUSALS)
    yield from transfer.problems(config)


def model_problems(model: "ModelConfig", is_drafter: bool) -> Iterator[str]:
    """Yields each architecture, format, dtype or size of the model that our device cannot run."""
    architecture = model.architectures[0]
    if not (is_drafter and (architecture in HEADS or architecture in MTP_DRAFTERS)):
        yield from problems_in(model, [_UNKNOWN_FAMILY])
    if architecture in FAMILIES and (need := FAMILIES[architecture].unmet_need):
        yield need
    yield from problems_in(model, _MODEL_REFUSALS)
    try:
        kind_of(model).check_model(model)
    except ValueError as error:
        yield str(error)


def check_model(model: "ModelConfig", is_drafter: bool) -> None:
    raise_first(model_problems(model, is_drafter))


def check_quantization(model: "ModelConfig") -> None:
    raise_first(problems_in(model, _FORMAT_REFUSALS))


@contextmanager
def naming_missing_packages() -> Iterator[None]:
    """Replaces vLLM's error on inspecting a model by one that names the missing package.

    vLLM imports a model's class before any of our checks, and says only that it failed.
    """
    try:
        yield
    except ValueError as error:
        for architecture, family in FAMILIES.items():
            if f"['{architecture}'] failed to be inspected" in str(error) and family.unmet_need:
                raise ValueError(family.unmet_need) from error
        raise


def unserved_format(what: str, model: "ModelConfig") -> ValueError:
    return ValueError(f"{_cannot_serve(what, model)} {_SERVED_FORMATS}")


def _cannot_serve(what: str, model: "ModelConfig") -> str:
    return f"vllm-ascend-spec cannot serve {what} ({model.model})."


def _has_int8_latents(config: "VllmConfig") -> bool:
    is_int8 = config.cache_config.cache_dtype == INT8
    return is_int8 and is_sparse(config.model_config.hf_text_config)


def _expert_groups(model: "ModelConfig") -> int:
    return getattr(model.hf_text_config, "n_group", None) or 1


def _experts_fit(model: "ModelConfig") -> bool:
    experts = model.get_num_experts()
    return experts <= MAX_LOCAL_EXPERTS and groups_fit(experts, _expert_groups(model))
