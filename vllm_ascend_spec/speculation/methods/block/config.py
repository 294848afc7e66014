"""Makes the config of a DFlash or DSpark head say to vLLM what its publisher meant."""

from typing import Any

from vllm.transformers_utils.configs.speculators import SpeculatorsConfig
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from vllm_ascend_spec.speculation.backend import current_backend
from vllm_ascend_spec.speculation.catalog import DRAFTS_A_BLOCK, Method

(DFLASH,), (DSPARK,) = Method.DFLASH.record.heads, Method.DSPARK.record.heads


def setting(config: Any, key: str, default: Any = None) -> Any:
    """z-lab nests some keys that DeepSpec has at the top."""
    nested = (getattr(config, "dflash_config", None) or {}).get(key)
    return getattr(config, key, default) if nested is None else nested


def adapt(config: Any, model: str, revision: str | None) -> Any:
    """Any other model's config is left alone."""
    label = "".join(config.architectures or ())
    if (label, config.model_type) == ("DSparkDraftModel", "qwen3"):  # also DeepSeek V4's name
        label = DSPARK
    if label not in (DFLASH, DSPARK):
        return config
    if isinstance(config, SpeculatorsConfig):
        _restore(config, get_hf_file_to_dict("config.json", model, revision))
    for key in ("markov_rank", "markov_head_type"):  # SpecForge nests them
        if (value := setting(config, key)) is not None:
            setattr(config, key, value)
    if setting(config, "projector_type") == "dspark":  # also where an export has relabelled it
        label = DSPARK
    config.sample_from_anchor = bool(setting(config, "sample_from_anchor", label == DSPARK))
    # DeepSpec saves DFlash as a DSpark without the Markov head.
    config.architectures = [label if getattr(config, "markov_rank", None) else DFLASH]
    # The first serves only adaptive verification, and the second approximates the Markov head.
    config.enable_confidence_head, config.dspark_draft_topk = False, None
    rows = setting(config, "block_size")
    drafts = rows - (not config.sample_from_anchor) if type(rows) is int else 0
    setattr(config, DRAFTS_A_BLOCK, min(drafts, current_backend().max_draft_tokens))
    return config


def _restore(config: Any, saved: dict[str, Any]) -> None:
    """What vLLM loses of the `speculators` format.

    There `sliding_window_non_causal` is about the sliding layers alone, and a full layer is never
    causal. vLLM applies it to all of DFlash's layers, and to none of DSpark's.
    """
    config.block_size = saved.get("block_size")
    if (sees_ahead := saved.get("sliding_window_non_causal")) is not None:
        nested = getattr(config, "dflash_config", None) or {}
        config.dflash_config = nested | {"causal": False if sees_ahead else None}  # None: by layer


def check_config(model: str, config: Any) -> None:
    mask = setting(config, "mask_token_id")
    layers = ("target_layer_ids", "dspark_target_layer_ids", "eagle_aux_hidden_state_layer_ids")
    needed = {
        "block_size with room for a draft": getattr(config, DRAFTS_A_BLOCK) > 0,
        "mask_token_id in its vocabulary": type(mask) is int and 0 <= mask < config.vocab_size,
        "target_layer_ids": any(setting(config, key) for key in (*layers, "layer_ids")),
    }
    if missing := [what for what, is_there in needed.items() if not is_there]:
        raise ValueError(
            f"The config.json of {model} has no {' and no '.join(missing)}. Give it the value "
            "that the head was trained with."
        )
