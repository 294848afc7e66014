"""Subclasses of vLLM's models and heads, where our own device needs one, and their registration."""

import sys

from vllm_ascend_spec.ascend.families import FAMILIES
from vllm_ascend_spec.speculation.methods.mtp.layers import MTP_LAYERS

_HEADS = {
    "EagleLlamaForCausalLM": "eagle:Eagle",
    "Eagle3LlamaForCausalLM": "eagle:Eagle3",
    "LlamaForCausalLMEagle3": "eagle:Eagle3",
    "Eagle3Qwen3ForCausalLM": "eagle:Eagle3Qwen3",
    "DFlashDraftModel": "blocks:DFlash",
    "Qwen3DSparkModel": "blocks:DSpark",
}


def register() -> None:
    from vllm import ModelRegistry

    register_families()
    for architecture, name in _HEADS.items():
        # vLLM takes seconds, in a new process, to look into a class that is only named. So it is
        # given the class itself if that has been imported already.
        path = f"{__name__}.{name}"
        module, _, kind = path.partition(":")
        ModelRegistry.register_model(architecture, getattr(sys.modules.get(module), kind, path))
    for layer in MTP_LAYERS.values():
        if layer.model_class:
            ModelRegistry.register_model(layer.architecture, f"{__name__}.{layer.model_class}")


def register_families() -> None:
    from vllm import ModelRegistry

    for architecture, family in FAMILIES.items():
        if family.model_class:
            ModelRegistry.register_model(architecture, family.model_class)
