"""One record a family of models that our own device serves."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    name: str
    # Where vLLM's default is transformers' code, which bypasses the fused rotary embedding and the
    # fused residual add.
    model_class: str | None = None
    # Weights that a layer has beyond Llama's.
    qkv_bias: bool = False
    qk_norm: bool = False


# By the architecture in config.json, which is also the name of transformers' class.
FAMILIES = {
    "LlamaForCausalLM": Family("Llama", "vllm.model_executor.models.llama:LlamaForCausalLM"),
    "MistralForCausalLM": Family("Mistral"),
    "Qwen2ForCausalLM": Family("Qwen2", "vllm_ascend_spec.models.qwen2:Qwen2", qkv_bias=True),
    "Qwen3ForCausalLM": Family("Qwen3", qk_norm=True),
    "GraniteForCausalLM": Family("Granite"),
}
SERVED = f"dense models of these families: {', '.join(each.name for each in FAMILIES.values())}"
