"""Architectures that vLLM lacks."""

# vLLM runs these through transformers' code by default, which bypasses the fused rotary embedding
# and the fused residual add.
_ON_FUSED_LAYERS = {
    "LlamaForCausalLM": "vllm.model_executor.models.llama:LlamaForCausalLM",
    "Qwen2ForCausalLM": "vllm_ascend_spec.models.qwen2:Qwen2",
}


def register(on_our_device: bool) -> None:
    from transformers import AutoConfig
    from vllm import ModelRegistry

    from vllm_ascend_spec.models.mlp_config import ARCHITECTURE, MlpSpeculatorConfig

    AutoConfig.register(MlpSpeculatorConfig.model_type, MlpSpeculatorConfig, exist_ok=True)
    ModelRegistry.register_model(ARCHITECTURE, "vllm_ascend_spec.models.mlp:MlpSpeculator")
    if on_our_device:
        for architecture, model_class in _ON_FUSED_LAYERS.items():
            ModelRegistry.register_model(architecture, model_class)
