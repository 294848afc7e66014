"""Architectures that vLLM lacks."""

from vllm_ascend_spec.catalog.families import FAMILIES


def register(on_our_device: bool) -> None:
    from transformers import AutoConfig
    from vllm import ModelRegistry

    from vllm_ascend_spec.models.mlp_config import ARCHITECTURE, MlpSpeculatorConfig

    AutoConfig.register(MlpSpeculatorConfig.model_type, MlpSpeculatorConfig, exist_ok=True)
    ModelRegistry.register_model(ARCHITECTURE, "vllm_ascend_spec.models.mlp:MlpSpeculator")
    for architecture, family in FAMILIES.items():
        if on_our_device and family.model_class:
            ModelRegistry.register_model(architecture, family.model_class)
