"""One record a family of models that our own device serves."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Family:
    name: str
    # Where vLLM's default is transformers' code, which bypasses the fused rotary embedding and the
    # fused residual add.
    model_class: str | None = None
    computed_as: str | None = None  # transformers' class, where it has none of this name
    # Weights that a layer has beyond Llama's.
    qkv_bias: bool = False
    qk_norm: bool = False
    out_bias: bool = True  # whether `attention_bias` gives the output's projection one too
    trial: Mapping[str, Any] = field(default_factory=dict)  # the config of `check`'s model


def _experts(key: str, **others: Any) -> dict[str, Any]:
    """Each token takes them all, or 16-bit rounding would change its choice and its logits."""
    return {key: 4, "num_experts_per_tok": 4, **others}


# By the architecture in config.json, which is also the name of transformers' class.
FAMILIES = {
    "LlamaForCausalLM": Family("Llama", "vllm.model_executor.models.llama:LlamaForCausalLM"),
    "MistralForCausalLM": Family("Mistral"),
    "Qwen2ForCausalLM": Family("Qwen2", "vllm_ascend_spec.models.qwen2:Qwen2", qkv_bias=True),
    "Qwen3ForCausalLM": Family("Qwen3", qk_norm=True),
    "GraniteForCausalLM": Family("Granite"),
    "MiMoForCausalLM": Family(
        "MiMo", computed_as="Qwen2ForCausalLM", qkv_bias=True, out_bias=False
    ),
    "Qwen3MoeForCausalLM": Family(
        "Qwen3-MoE", trial=_experts("num_experts", moe_intermediate_size=128)
    ),
    "Glm4MoeForCausalLM": Family(
        "GLM-4-MoE", out_bias=False, trial=_experts("n_routed_experts", moe_intermediate_size=128)
    ),
    "MixtralForCausalLM": Family("Mixtral", trial=_experts("num_local_experts")),
    "MiniMaxM2ForCausalLM": Family(
        "MiniMax-M2",
        "vllm_ascend_spec.models.minimax:MiniMaxM2",
        trial=_experts("num_local_experts", bos_token_id=1, eos_token_id=2),
    ),
    "GraniteMoeForCausalLM": Family("GraniteMoE", trial=_experts("num_local_experts")),
}
SERVED = f"these families: {', '.join(each.name for each in FAMILIES.values())}"
