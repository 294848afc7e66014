"""The tensors that a DFlash, DFlash2 or DSpark head reads."""

from typing import TYPE_CHECKING

from vllm_ascend_spec.speculation.catalog import DFLASH2
from vllm_ascend_spec.speculation.checkpoint import heads
from vllm_ascend_spec.speculation.checkpoint.expected import Expected, Shapes, linear, norms, under
from vllm_ascend_spec.speculation.checkpoint.files import Weights

if TYPE_CHECKING:
    from transformers import PretrainedConfig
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
    if model.architecture == DFLASH2:
        required |= _added_by_dflash2(config, weights)
    expected = heads.with_embedding_and_lm_head(config, required)
    expected.spare += ("confidence_head.",)  # Only adaptive verification would use it.
    return expected


def _added_by_dflash2(config: "PretrainedConfig", weights: Weights) -> Shapes:
    """Returns the tensors of each layer's two convolutions, and of the selector."""
    own, hidden = config.dflash_config, config.hidden_size
    taps, rank = own["conv_kernel_size"], own["selector_rank"]
    # One half of a convolution is for its sublayer's input, and the other for the output.
    convolution = linear("kernel_projection", 2 * taps * hidden // own["conv_group_size"], hidden)
    convolution["base_kernel"] = (2, taps, hidden)
    shapes = linear("candidate_selector.hidden_projection", rank, hidden)
    for index in range(config.num_hidden_layers):
        for name in ("attention_conv", "mlp_conv"):
            shapes |= under(f"{heads.layer_prefix(index, weights)}{name}.", convolution)
    for side in ("predecessor", "successor"):
        # The authors' class saves a codebook with this suffix, and their published files lack it.
        name = f"candidate_selector.{side}_codebook"
        suffix = ".weight" if f"{name}.weight" in weights else ""
        shapes[name + suffix] = (config.vocab_size, rank)
    return shapes


def dspark_tensors(model: "ModelConfig", weights: Weights) -> Expected:
    """Returns DFlash's tensors, and the two low-rank factors of the Markov head."""
    config = model.hf_config
    expected = dflash_tensors(model, weights)
    for name, rows in (("w1", config.vocab_size), ("w2", heads.draft_vocab_size(config))):
        expected.required |= linear(f"markov_head.markov_{name}", rows, config.markov_rank)
    return expected
