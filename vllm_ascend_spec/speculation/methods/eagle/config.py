"""Makes an EAGLE head's config say to vLLM what its publisher meant."""

from typing import Any

from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.speculation.checkpoint.files import Weights

LAYERS = "eagle_aux_hidden_state_layer_ids"


def _default_layers(depth: int) -> list[int]:
    return [2, depth // 2, depth - 3]


def name_layers(config: Any, depth: int) -> None:
    """vLLM reads the target's layers only at the top level, where 1 is the first layer's output.

    SpecForge and NVIDIA's ModelOpt list them under `eagle_config`, and call that output 0.
    """
    nested = (getattr(config, "eagle_config", None) or {}).get(LAYERS)
    if not getattr(config, LAYERS, None) and nested and all(type(n) is int for n in nested):
        # A few trainers count as vLLM does. Those show by these two signs.
        counts_from_one = max(nested) == depth or nested == _default_layers(depth)
        setattr(config, LAYERS, [layer + (not counts_from_one) for layer in nested])
        logger.info(
            "The head's eagle_config lists the layers %s, which are %s as vLLM counts. To read "
            "others, put %s at the top of its config.json.",
            *(nested, getattr(config, LAYERS), LAYERS),
        )
    if layers := getattr(config, LAYERS, None):
        config.num_aux_hidden_states = len(layers)


def check_layers(spec: Any, depth: int) -> None:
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
            *(spec.model, layers),
        )


def follow_weights(config: Any, weights: Weights | None) -> None:
    """To EAGLE's authors, `bias` is that of `fc`, and true unless it is given. To vLLM it is
    attention's. So the weights decide which biases there are."""
    has = weights.any_ends_with if weights else lambda ending: False
    if weights:
        config.bias, config.attention_bias = False, has("o_proj.bias")
    config.qkv_bias = has("q_proj.bias") or getattr(config, "attention_bias", False)
    config.fc_bias, config.has_lm_head = has("fc.bias"), has("lm_head.weight")
    nested = (getattr(config, "eagle_config", None) or {}).get("norm_before_fc")
    config.norm_before_fc = (
        has("input_norm.weight") or nested or getattr(config, "norm_before_fc", False)
    )
