"""The tensors that an EAGLE or EAGLE-3 head reads.

`note_optional_weights` in config.py has noted in the head's config which optional parts it has.
"""

from typing import TYPE_CHECKING

from vllm_ascend_spec.speculation.checkpoint import heads
from vllm_ascend_spec.speculation.checkpoint.expected import Expected, linear, norms, under
from vllm_ascend_spec.speculation.checkpoint.files import Weights

if TYPE_CHECKING:
    from vllm.config import ModelConfig


def eagle_tensors(model: "ModelConfig", weights: Weights) -> Expected:
    config = model.hf_config
    hidden = config.hidden_size
    required = linear("fc", hidden, 2 * hidden, config.fc_bias)
    for index in range(config.num_hidden_layers):
        required |= under(f"layers.{index}.", heads.decoder_layer(model, hidden, qk_norm=False))
    del required["layers.0.input_layernorm.weight"]
    if config.has_lm_head:
        required |= linear("lm_head", config.vocab_size, hidden)
    optional = linear("embed_tokens", config.vocab_size, hidden)
    return Expected(required, optional, spare=heads.TRAINING_ONLY)


def eagle3_tensors(model: "ModelConfig", weights: Weights) -> Expected:
    config = model.hf_config
    hidden = config.hidden_size
    qk_norm = "Qwen3" in model.architectures[0]
    expected = heads.with_embedding_and_lm_head(config, norms(hidden, "norm"))
    for index in range(config.num_hidden_layers):
        # Only the first layer reads the embedding beside the hidden state, with a norm for each.
        is_first = index == 0
        prefix = heads.layer_prefix(index, weights)
        inputs = 2 * hidden if is_first else hidden
        expected.required |= under(prefix, heads.decoder_layer(model, inputs, qk_norm))
        state_norm = norms(hidden, f"{prefix}hidden_norm")
        (expected.required if is_first else expected.optional).update(state_norm)

    # `fc` combines the target's auxiliary hidden states into one.
    state_size = getattr(config, "target_hidden_size", hidden)
    num_states = config.num_aux_hidden_states
    fc = linear("fc", hidden, num_states * state_size, config.fc_bias)
    if config.norm_before_fc:
        fc |= norms(num_states * state_size, "input_norm")
    if getattr(config, "fc_norm", False):
        fc |= norms(state_size, *(f"fc_norm.{index}" for index in range(num_states)))
    uses_fc = (getattr(config, "eagle_config", None) or {}).get("use_aux_hidden_state", True)
    (expected.required if uses_fc else expected.optional).update(fc)
    return expected
