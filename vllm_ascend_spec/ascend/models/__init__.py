"""Our subclasses of vLLM's models and heads, and their registration with vLLM."""

import sys

from vllm_ascend_spec.ascend.families import FAMILIES
from vllm_ascend_spec.speculation.methods.mtp.layers import MTP_LAYERS

_HEADS = {
    "EagleLlamaForCausalLM": "eagle:Eagle",
    "Eagle3LlamaForCausalLM": "eagle:Eagle3",
    "LlamaForCausalLMEagle3": "eagle:Eagle3",
    "Eagle3Qwen3ForCausalLM": "eagle:Eagle3Qwen3",
    "DFlashDraftModel": "blocks:DFlash",
    "DFlash2DraftModel": "blocks:DFlash2",
    "Qwen3DSparkModel": "blocks:DSpark",
}


def register() -> None:
    """Registers our classes of targets, heads and MTP layers."""
    from vllm import ModelRegistry

    register_families()
    for architecture, name in _HEADS.items():
        # vLLM takes seconds, in a new process, to inspect a class that is given by name. So it is
        # given the class itself if that has been imported already.
        path = f"{__name__}.{name}"
        module, _, class_name = path.partition(":")
        ModelRegistry.register_model(
            architecture, getattr(sys.modules.get(module), class_name, path)
        )
    for layer in MTP_LAYERS.values():
        if layer.model_class:
            ModelRegistry.register_model(layer.architecture, f"{__name__}.{layer.model_class}")


def register_families() -> None:
    from vllm import ModelRegistry

    for architecture, family in FAMILIES.items():
        if family.model_class:
            ModelRegistry.register_model(architecture, family.model_class)
