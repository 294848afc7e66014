"""The tensors that a DFlash or DSpark head reads."""

from typing import TYPE_CHECKING

from vllm_ascend_spec.speculation.checkpoint import heads
from vllm_ascend_spec.speculation.checkpoint.expected import Expected, linear, norms, under
from vllm_ascend_spec.speculation.checkpoint.files import Weights

if TYPE_CHECKING:
    from vllm.config import ModelConfig


def dflash_tensors(model: "ModelConfig", weights: Weights) -> Expected:
    config = model.hf_config
    hidden = config.hidden_size
    state_size = getattr(config, "target_hidden_size", None) or hidden
    required = linear("fc", hidden, config.num_aux_hidden_states * state_size)
    required |= norms(hidden, "hidden_norm", "norm")
    for index in range(config.num_hidden_layers):
        layer = heads.decoder_layer(model, hidden, qk_norm=True)
        required |= under(heads.layer_prefix(index, weights), layer)
    expected = heads.with_embedding_and_lm_head(config, required)
    expected.spare += ("confidence_head.",)  # Only adaptive verification would use it.
    return expected


def dspark_tensors(model: "ModelConfig", weights: Weights) -> Expected:
    """Returns DFlash's tensors, and the two low-rank factors of the Markov head."""
    config = model.hf_config
    expected = dflash_tensors(model, weights)
    for name, rows in (("w1", config.vocab_size), ("w2", heads.draft_vocab_size(config))):
        expected.required |= linear(f"markov_head.markov_{name}", rows, config.markov_rank)
    return expected
