"""The tensors that EAGLE, DFlash and DSpark heads have in common.

Each method lists all of its tensors in speculation/methods/*/tensors.py.
"""

from typing import TYPE_CHECKING

from vllm_ascend_spec.speculation.checkpoint.expected import (
    Expected,
    Shapes,
    attention,
    linear,
    mlp,
    norms,
    under,
)
from vllm_ascend_spec.speculation.checkpoint.files import Weights

if TYPE_CHECKING:
    from transformers import PreTrainedConfig
    from vllm.config import ModelConfig

# Only training reads `t2d`, and only parallel drafting reads `mask_hidden`.
TRAINING_ONLY = ("t2d", "mask_hidden")


def decoder_layer(model: "ModelConfig", inputs: int, qk_norm: bool) -> Shapes:
    """Returns the tensors of a Llama-style layer whose attention reads `inputs` features."""
    config = model.hf_config
    hidden = config.hidden_size
    biased = "qkv" if getattr(config, "qkv_bias", False) else ""
    if getattr(config, "attention_bias", False):
        biased = "qkvo"
    shapes = attention(model, inputs, biased)
    has_mlp_bias = getattr(config, "mlp_bias", False)
    shapes |= under("mlp.", mlp(hidden, config.intermediate_size, has_mlp_bias))
    shapes |= norms(hidden, "input_layernorm", "post_attention_layernorm")
    if qk_norm:
        shapes |= norms(model.get_head_size(), "self_attn.q_norm", "self_attn.k_norm")
    return shapes


def layer_prefix(index: int, weights: Weights) -> str:
    """Returns a layer's prefix in this checkpoint. EAGLE-3's authors call the first `midlayer`."""
    is_midlayer = weights.has_module("midlayer") and not weights.has_module("layers.0.self_attn")
    return "midlayer." if index == 0 and is_midlayer else f"layers.{index}."


def draft_vocab_size(config: "PreTrainedConfig") -> int:
    return getattr(config, "draft_vocab_size", None) or config.vocab_size


def with_embedding_and_lm_head(config: "PreTrainedConfig", required: Shapes) -> Expected:
    """Returns `required` together with the embedding, the LM head and its token map `d2t`.

    A head borrows the target's embedding or LM head if it has none. The target's LM head covers
    the whole vocabulary, so a head with a smaller draft vocabulary must have its own.
    """
    draft_vocab = draft_vocab_size(config)
    embedding = linear("embed_tokens", config.vocab_size, config.hidden_size)
    expected = Expected(required, optional=embedding, spare=TRAINING_ONLY)
    lm_head = linear("lm_head", draft_vocab, config.hidden_size) | {"d2t": (draft_vocab,)}
    (expected.required if draft_vocab < config.vocab_size else expected.optional).update(lm_head)
    return expected
