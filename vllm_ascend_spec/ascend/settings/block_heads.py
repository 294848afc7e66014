"""Refuses unimplemented variants of DFlash and DSpark, and heads that do not fit the target."""

from typing import TYPE_CHECKING, Any

from vllm_ascend_spec.ascend.families import GUEST_MODE
from vllm_ascend_spec.ascend.quantization import rotation
from vllm_ascend_spec.speculation.catalog import DFLASH2, HEADS
from vllm_ascend_spec.speculation.checkpoint.files import Weights
from vllm_ascend_spec.speculation.methods.block.config import setting

if TYPE_CHECKING:
    from transformers import PretrainedConfig
    from vllm.config import SpeculativeConfig

    from vllm_ascend_spec.ascend.quantization.formats.base import QuantFormat

# This maps a word in an architecture's name to the variant that it marks. The first match wins.
_VARIANTS = {
    "DFlash2": "this family's DFlash2",
    "DSpine": "DSpine",
    "XPress": "XPress",
    "LiLiCorr": "LiLiCorr",
    "Domino": "Domino",
    "DSpark": "this family's DSpark",
    "DFlash": "this family's DFlash",
    "MuseGlimmerAssistant": "this family's DFlash",
}
_UNSUPPORTED_OPTIONS = {
    "enable_adaptive_verification": "adaptive verification",
    "dspark_draft_topk": "a Markov head on the best tokens alone",
}
_BORROWED_WEIGHTS = ("embed_tokens.weight", "lm_head.weight")


def refuse_variants(settings: dict[str, Any], config: "PretrainedConfig") -> None:
    architecture = "".join(config.architectures or ())
    if architecture not in HEADS:
        named = next((name for word, name in _VARIANTS.items() if word in architecture), None)
        variant = named and f"{named}, {architecture}"
    else:
        variant = (
            _unsupported_feature(settings, config) if HEADS[architecture].record.one_pass else None
        )
    if variant:
        raise ValueError(
            f"vllm-ascend-spec cannot serve {variant} ({settings['model']}). It serves plain "
            f"DFlash, DFlash2 and DSpark, with Qwen3's layers (docs/methods.md). {GUEST_MODE}"
        )


def _unsupported_feature(settings: dict[str, Any], config: "PretrainedConfig") -> str | None:
    """Names a feature of the head or of the settings that we have not implemented, if any."""
    # SpecForge labels each of its exports as DFlash, and tells them apart by these keys.
    projector = setting(config, "projector_type")
    if projector not in (None, "dflash", "dflash2", "dspark"):
        return f"{str(projector).capitalize()}, a head with projector_type {projector!r}"
    if (mode := setting(config, "attention_mode")) not in (None, "gqa", "mha"):
        return f"a head with attention_mode {mode!r}"
    kind = getattr(config, "markov_rank", 0) and getattr(config, "markov_head_type", None)
    if kind and kind.lower() != "vanilla":
        return f"DSpark with markov_head_type {kind!r}"
    if setting(config, "attention_sink_bias") or setting(config, "add_swa_attention_sink_bias"):
        return "a head with attention sinks"
    if not setting(config, "use_aux_hidden_state", True):
        return "a head with use_aux_hidden_state false"
    if config.architectures == [DFLASH2] and (feature := _unsupported_in_dflash2(config)):
        return f"DFlash2 with {feature}"
    return next(
        (f"{name}, {key}" for key, name in _UNSUPPORTED_OPTIONS.items() if settings.get(key)), None
    )


def _unsupported_in_dflash2(config: "PretrainedConfig") -> str | None:
    if getattr(config, "no_rope_layers", None):
        return "no_rope_layers"
    if (kind := setting(config, "draft_ffn_type")) not in (None, "dense"):
        return f"draft_ffn_type {kind!r}"
    # Its candidates are columns of the LM head, and nothing maps them by `d2t`.
    if getattr(config, "draft_vocab_size", None) not in (None, config.vocab_size):
        return "a draft_vocab_size other than its vocab_size"
    return None


def check_borrowing(
    spec: "SpeculativeConfig", target_format: "QuantFormat | None", weights: Weights | None
) -> None:
    """Refuses a head that lacks an embedding or an output layer and cannot use the target's."""
    head, target = spec.draft_model_config, spec.target_model_config
    lacks = " and ".join(name for name in _BORROWED_WEIGHTS if weights and name not in weights)
    if lacks and head.get_vocab_size() != target.get_vocab_size():
        why = f"its vocabulary has {target.get_vocab_size():,} rows, not {head.get_vocab_size():,}"
    elif lacks and rotation.is_rotated(target_format):
        why = "it is rotated (QuaRot)"
    else:
        return
    raise ValueError(
        f"The head {head.model} has no {lacks}, and cannot borrow from {target.model}: {why}. "
        "Use a head that has both, or the target that this one was trained for."
    )
