"""The sizes at which the trials run: those of one rank's share of the model."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from vllm.config import VllmConfig

from vllm_ascend_spec.ascend.attention.recurrent.sizes import StateSizes
from vllm_ascend_spec.ascend.families import is_recurrent
from vllm_ascend_spec.ascend.quantization.formats.base import QuantFormat
from vllm_ascend_spec.ascend.quantization.schemes.w8a8.scheme import W8A8


class Heads(NamedTuple):
    """The paged attention of one model."""

    heads: int
    kv_heads: int
    size: int
    window: int | None = None


@dataclass(frozen=True)
class ModelSizes:
    dtype: torch.dtype
    vocab: int
    hidden: int
    rows: int  # of a request that verifies its longest draft
    max_kv_len: int
    attention: tuple[Heads, ...] = ()  # the target's, and then a drafter's; none that is latent
    recurrent: StateSizes | None = None
    # Each of these is the outputs of a product with `hidden` inputs, or 0 if the model has none.
    int8_outputs: int = 0
    float_expert_outputs: int = 0
    int8_expert_outputs: int = 0
    has_static_experts: bool = False

    @classmethod
    def of(cls, config: VllmConfig) -> "ModelSizes":
        model, parallel = config.model_config, config.parallel_config
        text, ranks = model.hf_text_config, parallel.tensor_parallel_size
        max_k = config.num_speculative_tokens
        inner = getattr(text, "moe_intermediate_size", None) or text.intermediate_size
        if not parallel.enable_expert_parallel:
            inner //= ranks * parallel.data_parallel_size
        expert_outputs = 2 * inner if model.get_num_experts() else 0
        quantized = config.quant_config
        scheme = quantized.experts_scheme() if isinstance(quantized, QuantFormat) else None
        dense_inner = getattr(text, "intermediate_size", text.hidden_size)
        return cls(
            dtype=model.dtype,
            vocab=model.get_vocab_size(),
            hidden=text.hidden_size,
            rows=max_k + 1,
            max_kv_len=model.max_model_len,
            attention=_paged_attention(config),
            recurrent=StateSizes.of(text, ranks, max_k) if is_recurrent(model) else None,
            int8_outputs=2 * dense_inner // ranks if quantized else 0,
            float_expert_outputs=expert_outputs if scheme is None else 0,
            int8_expert_outputs=expert_outputs if isinstance(scheme, W8A8) else 0,
            has_static_experts=scheme is not None and scheme.is_static,
        )


def _paged_attention(config: VllmConfig) -> tuple[Heads, ...]:
    models = [(config.model_config, config.parallel_config)]
    if (spec := config.speculative_config) and spec.draft_model_config is not None:
        models.append((spec.draft_model_config, spec.draft_parallel_config))
    found = [
        Heads(
            model.get_num_attention_heads(parallel),
            model.get_num_kv_heads(parallel),
            model.get_head_size(),
            model.get_sliding_window(),
        )
        for model, parallel in models
        if model.get_num_attention_heads(parallel) and not model.is_deepseek_mla
    ]
    return tuple(dict.fromkeys(found))
