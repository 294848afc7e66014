"""Architectures that vLLM lacks."""

from vllm_ascend_spec.catalog.families import FAMILIES
from vllm_ascend_spec.catalog.mtp import MTP_LAYERS

_HEADS = {
    "EagleLlamaForCausalLM": "Eagle",
    "Eagle3LlamaForCausalLM": "Eagle3",
    "LlamaForCausalLMEagle3": "Eagle3",
    "Eagle3Qwen3ForCausalLM": "Eagle3Qwen3",
}


def register(on_our_device: bool) -> None:
    from transformers import AutoConfig
    from vllm import ModelRegistry

    from vllm_ascend_spec.models.mlp_config import ARCHITECTURE, MlpSpeculatorConfig

    AutoConfig.register(MlpSpeculatorConfig.model_type, MlpSpeculatorConfig, exist_ok=True)
    ModelRegistry.register_model(ARCHITECTURE, "vllm_ascend_spec.models.mlp:MlpSpeculator")
    if on_our_device:
        register_families()
        for architecture, name in _HEADS.items():
            ModelRegistry.register_model(architecture, f"{__name__}.eagle:{name}")
        for layer in MTP_LAYERS.values():
            if layer.model_class:
                ModelRegistry.register_model(layer.architecture, f"{__name__}.{layer.model_class}")


def register_families() -> None:
    from vllm import ModelRegistry

    for architecture, family in FAMILIES.items():
        if family.model_class:
            ModelRegistry.register_model(architecture, family.model_class)
