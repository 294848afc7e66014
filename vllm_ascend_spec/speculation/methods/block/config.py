"""Normalises the config of a DFlash or DSpark head, so that vLLM reads it as its publisher meant.

z-lab, DeepSpec, SpecForge and the `speculators` format each save these heads in their own way.
"""

from typing import TYPE_CHECKING, Any

from vllm.transformers_utils.configs.speculators import SpeculatorsConfig
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from vllm_ascend_spec.speculation.backend import current_backend
from vllm_ascend_spec.speculation.catalog import DFLASH2, DRAFT_TOKENS_PER_BLOCK, Method

if TYPE_CHECKING:
    from transformers import PretrainedConfig

# The architecture of each method's heads.
DFLASH, _ = Method.DFLASH.record.heads
(DSPARK,) = Method.DSPARK.record.heads
# The keys that size DFlash2's convolutions and selector, and those that scale its values.
_DFLASH2_SIZES = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
_DFLASH2_SCALES = ("input_embedding_scale", "output_multiplier", "final_logit_softcapping")


def setting(config: "PretrainedConfig", key: str, default: Any = None) -> Any:
    """Returns a key's value. z-lab nests in `dflash_config` what DeepSpec has at the top level."""
    nested = (getattr(config, "dflash_config", None) or {}).get(key)
    return getattr(config, key, default) if nested is None else nested


def adapt(config: "PretrainedConfig", model: str, revision: str | None) -> "PretrainedConfig":
    """Normalises a block head's config in place, and returns it. Any other config is left alone."""
    label = "".join(config.architectures or ())
    # DeepSeek V4's head has this architecture too, so the model type has to decide.
    if (label, config.model_type) == ("DSparkDraftModel", "qwen3"):
        label = DSPARK
    if label not in (DFLASH, DFLASH2, DSPARK):
        return config
    if isinstance(config, SpeculatorsConfig):
        _restore_speculators_keys(config, get_hf_file_to_dict("config.json", model, revision))
    for key in ("markov_rank", "markov_head_type"):  # SpecForge nests these.
        if (value := setting(config, key)) is not None:
            setattr(config, key, value)
    if setting(config, "projector_type") == "dspark":  # This holds even if an export relabelled it.
        label = DSPARK
    config.sample_from_anchor = bool(setting(config, "sample_from_anchor", label == DSPARK))
    # SGLang knows DFlash2 by its keys, whatever the label.
    if label == DFLASH2 or (label == DFLASH and setting(config, "selector_rank")):
        label = DFLASH2
        _nest(config, *_DFLASH2_SIZES, *_DFLASH2_SCALES)
    elif not getattr(config, "markov_rank", None):
        label = DFLASH  # DeepSpec saves DFlash as a DSpark without the Markov head.
    config.architectures = [label]
    config.enable_confidence_head = False  # It serves only adaptive verification.
    config.dspark_draft_topk = None  # It would only approximate the Markov head.
    rows = setting(config, "block_size")
    max_k = rows - (not config.sample_from_anchor) if type(rows) is int else 0
    setattr(config, DRAFT_TOKENS_PER_BLOCK, min(max_k, current_backend().max_draft_tokens))
    return config


def _nest(config: "PretrainedConfig", *keys: str) -> None:
    """Puts those of the keys that have a value into `dflash_config`, where vLLM reads them."""
    found = (getattr(config, "dflash_config", None) or {}) | {
        key: setting(config, key) for key in keys
    }
    config.dflash_config = {key: value for key, value in found.items() if value is not None}


def _restore_speculators_keys(config: "PretrainedConfig", saved: dict[str, Any]) -> None:
    """Restores what vLLM loses when it converts a config.json in the `speculators` format.

    In that format, `sliding_window_non_causal` concerns the sliding-window layers alone, and a
    full-attention layer is never causal. vLLM applies the key to all of DFlash's layers, and to
    none of DSpark's.
    """
    config.block_size = saved.get("block_size")
    config.draft_ffn_type = saved.get("draft_ffn_type")
    if (sees_ahead := saved.get("sliding_window_non_causal")) is not None:
        nested = getattr(config, "dflash_config", None) or {}
        # With None, each layer's type decides whether it is causal.
        config.dflash_config = nested | {"causal": False if sees_ahead else None}


def check_config(model: str, config: "PretrainedConfig") -> None:
    """Raises ValueError if a config that `adapt` has normalised lacks a key that the head needs."""
    mask = setting(config, "mask_token_id")
    layers = ("target_layer_ids", "dspark_target_layer_ids", "eagle_aux_hidden_state_layer_ids")
    needed = {
        "block_size with room for a draft": getattr(config, DRAFT_TOKENS_PER_BLOCK) > 0,
        "mask_token_id in its vocabulary": type(mask) is int and 0 <= mask < config.vocab_size,
        "target_layer_ids": any(setting(config, key) for key in (*layers, "layer_ids")),
    }
    if config.architectures == [DFLASH2]:
        needed |= _needs_of_dflash2(config)
    if missing := [what for what, is_there in needed.items() if not is_there]:
        raise ValueError(
            f"The config.json of {model} has no {' and no '.join(missing)}. Give it the value "
            "that the head was trained with."
        )


def _needs_of_dflash2(config: "PretrainedConfig") -> dict[str, bool]:
    """Returns what a DFlash2 head's config must have, and whether it has it."""
    own = config.dflash_config
    sizes = {
        f"{key} that is a positive integer": type(own.get(key)) is int and own[key] > 0
        for key in _DFLASH2_SIZES
    }
    if not all(sizes.values()):
        return sizes
    group_size, top_k = own["conv_group_size"], own["selector_top_k"]
    multiplier = own.get("output_multiplier", 1)
    return {
        "conv_group_size that divides its hidden_size": config.hidden_size % group_size == 0,
        "selector_top_k within its vocabulary": top_k <= config.vocab_size,
        "output_multiplier above 0": type(multiplier) in (int, float) and multiplier > 0,
    }
