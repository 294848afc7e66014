"""Refuses the kinds of DFlash and DSpark that we have not built, and heads that cannot work."""

from typing import Any

from vllm_ascend_spec.ascend.quantization import rotation
from vllm_ascend_spec.ascend.refusals import GUEST_MODE
from vllm_ascend_spec.speculation.catalog import HEADS
from vllm_ascend_spec.speculation.checkpoint.files import Weights
from vllm_ascend_spec.speculation.methods.block.config import setting

# A word in the architecture -> the variant. The first that fits wins.
_VARIANTS = {
    "DFlash2": "DFlash2",
    "DSpine": "DSpine",
    "XPress": "XPress",
    "LiLiCorr": "LiLiCorr",
    "Domino": "Domino",
    "DSpark": "this family's DSpark",
    "DFlash": "this family's DFlash",
    "MuseGlimmerAssistant": "this family's DFlash",
}
_OPTIONS = {
    "enable_adaptive_verification": "adaptive verification",
    "dspark_draft_topk": "a Markov head on the best tokens alone",
}
_TABLES = ("embed_tokens.weight", "lm_head.weight")


def refuse_variants(settings: dict[str, Any], config: Any) -> None:
    architecture = "".join(config.architectures or ())
    if architecture not in HEADS:
        named = next((name for word, name in _VARIANTS.items() if word in architecture), None)
        variant = named and f"{named}, {architecture}"
    else:
        variant = _unbuilt_part(settings, config) if HEADS[architecture].record.one_pass else None
    if variant:
        raise ValueError(
            f"vllm-ascend-spec cannot serve {variant} ({settings['model']}). It serves plain "
            f"DFlash and DSpark, with Qwen3's layers (docs/methods.md). {GUEST_MODE}"
        )


def _unbuilt_part(settings: dict[str, Any], config: Any) -> str | None:
    # SpecForge labels each of its exports as DFlash, and tells them apart by these keys.
    if (projector := setting(config, "projector_type")) not in (None, "dflash", "dspark"):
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
    return next((f"{name}, {key}" for key, name in _OPTIONS.items() if settings.get(key)), None)


def check_borrowing(spec: Any, targets: Any, weights: Weights | None) -> None:
    """What a head lacks of an embedding and an output layer, it takes from the target."""
    head, target = spec.draft_model_config, spec.target_model_config
    lacks = " and ".join(name for name in _TABLES if weights and name not in weights)
    if lacks and head.get_vocab_size() != target.get_vocab_size():
        why = f"its vocabulary has {target.get_vocab_size():,} rows, not {head.get_vocab_size():,}"
    elif lacks and rotation.is_rotated(targets):
        why = "it is rotated (QuaRot)"
    else:
        return
    raise ValueError(
        f"The head {head.model} has no {lacks}, and cannot borrow from {target.model}: {why}. "
        "Use a head that has both, or the target that this one was trained for."
    )
