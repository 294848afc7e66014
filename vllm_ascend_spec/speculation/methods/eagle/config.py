"""Rewrites an EAGLE head's config so that vLLM reads it as its publisher meant it."""

from typing import TYPE_CHECKING

from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.speculation.checkpoint.files import Weights

if TYPE_CHECKING:
    from transformers import PreTrainedConfig
    from vllm.config import SpeculativeConfig

LAYERS = "eagle_aux_hidden_state_layer_ids"


def _default_layers(depth: int) -> list[int]:
    return [2, depth // 2, depth - 3]


def resolve_aux_layer_ids(config: "PreTrainedConfig", depth: int) -> None:
    """Puts the ids of the target layers that the head reads where vLLM looks for them.

    vLLM reads them only at the config's top level, where 1 is the first layer's output. SpecForge
    and NVIDIA's ModelOpt list them under `eagle_config`, and call that output 0. `depth` is the
    target's number of layers.
    """
    nested = (getattr(config, "eagle_config", None) or {}).get(LAYERS)
    if not getattr(config, LAYERS, None) and nested and all(type(n) is int for n in nested):
        # A few trainers count as vLLM does. Their lists reach `depth`, or equal vLLM's default.
        counts_from_one = max(nested) == depth or nested == _default_layers(depth)
        setattr(config, LAYERS, [layer + (not counts_from_one) for layer in nested])
        logger.info(
            "The head's eagle_config lists the layers %s, which are %s as vLLM counts. To read "
            "others, put %s at the top of its config.json.",
            nested,
            getattr(config, LAYERS),
            LAYERS,
        )
    if layers := getattr(config, LAYERS, None):
        config.num_aux_hidden_states = len(layers)


def check_aux_layer_ids(spec: "SpeculativeConfig", depth: int) -> None:
    """Records how many target layers the head reads, and refuses repeated or missing ones."""
    from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import get_eagle3_aux_layers_from_config

    config = spec.draft_model_config.hf_config
    layers = list(get_eagle3_aux_layers_from_config(spec) or _default_layers(depth))
    config.num_aux_hidden_states = len(layers)
    if spec.uses_aux_hidden_states and len({*range(depth + 1)} & {*layers}) < len(layers):
        key = LAYERS if spec.method == "eagle3" else "target_layer_ids, which are each 1 less"
        raise ValueError(
            f"The head {spec.model} reads the layers {layers}, but they must differ, and the "
            f"target has 0 to {depth}. Use a head made for the target, or mend its {key}."
        )
    if spec.uses_aux_hidden_states and layers != sorted(layers):
        logger.warning(
            "The head %s lists the layers %s, but is given them in rising order. If it was trained "
            "on the listed order, it drafts badly until the columns of its fc.weight are sorted.",
            spec.model,
            layers,
        )


def note_optional_weights(config: "PreTrainedConfig", weights: Weights | None) -> None:
    """Notes in the config which optional parts the head's weights have.

    The config alone is ambiguous. To EAGLE's authors, `bias` is the bias of `fc` and defaults to
    true. To vLLM, it is attention's.
    """
    has = weights.any_ends_with if weights else lambda ending: False
    if weights:
        config.bias = False
        config.attention_bias = has("o_proj.bias")
    config.qkv_bias = has("q_proj.bias") or getattr(config, "attention_bias", False)
    config.fc_bias = has("fc.bias")
    config.has_lm_head = has("lm_head.weight")
    nested = (getattr(config, "eagle_config", None) or {}).get("norm_before_fc")
    config.norm_before_fc = (
        has("input_norm.weight") or nested or getattr(config, "norm_before_fc", False)
    )
