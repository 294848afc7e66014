"""One record for each model family whose checkpoints hold a multi-token prediction (MTP) layer.

Such a layer projects the target's last hidden state and the next token's embedding into one
vector, and runs one more decoder layer of its family on that.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


@dataclass(frozen=True)
class MtpLayer:
    """How a family saves its MTP layer, and which class loads it."""

    architecture: str  # vLLM's name for the drafter
    model_class: str | None  # "module:Class" under ascend/models/, or None to use vLLM's own
    prefix: str  # of the layer's weights; {depth} stands for the target's number of layers

    # These names follow the prefix.
    mixer: str  # the projection that combines the embedding and the hidden state
    norms: tuple[str, ...]  # the norms of the embedding, the hidden state and the output
    block: str = ""  # the decoder layer
    embedding: str | None = None  # the layer's own embedding, which a checkpoint may leave out
    head: str | None = None  # the layer's own LM head, which a checkpoint may leave out

    count_key: str = "num_nextn_predict_layers"  # the key of config.json that counts MTP layers
    default_count: int | None = None  # the count, where the published config.json lacks that key

    def prefix_in(self, config: "PreTrainedConfig") -> str:
        return self.prefix.format(depth=config.num_hidden_layers)


def _qwen(architecture: str, model_class: str, **fields: Any) -> MtpLayer:
    norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    return MtpLayer(architecture, model_class, "mtp.", "fc", norms, "layers.0.", **fields)


def _as_deepseek(architecture: str, model_class: str) -> MtpLayer:
    return MtpLayer(
        architecture,
        model_class,
        prefix="model.layers.{depth}.",
        mixer="eh_proj",
        norms=("enorm", "hnorm", "shared_head.norm"),
        embedding="embed_tokens.weight",
        head="shared_head.head.weight",
    )


_QWEN3_5 = _qwen("Qwen3_5MTP", "recurrent.qwen3_5:Qwen3_5Mtp", count_key="mtp_num_hidden_layers")
_QWEN3_5_MOE = _qwen(
    "Qwen3_5MoeMTP", "recurrent.qwen3_5:Qwen3_5MoeMtp", count_key="mtp_num_hidden_layers"
)

# The target's architecture -> its MTP layer.
MTP_LAYERS = {
    "MiMoForCausalLM": MtpLayer(
        "MiMoMTPModel",
        "mtp:MiMoMtp",
        prefix="model.mtp_layers.0.",
        mixer="input_proj",
        norms=("token_layernorm", "hidden_layernorm", "final_layernorm"),
    ),
    "Glm4MoeForCausalLM": _as_deepseek("Glm4MoeMTPModel", "mtp:Glm4MoeMtp"),
    "Glm4MoeLiteForCausalLM": _as_deepseek("Glm4MoeLiteMTPModel", "latent:LatentMtp"),
    "GlmMoeDsaForCausalLM": _as_deepseek("DeepseekV32MTPModel", "latent:LatentMtp"),
    "DeepseekV3ForCausalLM": _as_deepseek("DeepSeekMTPModel", "latent:LatentMtp"),
    "DeepseekV32ForCausalLM": _as_deepseek("DeepseekV32MTPModel", "latent:LatentMtp"),
    "Qwen3_5ForConditionalGeneration": _QWEN3_5,
    "Qwen3_5ForCausalLM": _QWEN3_5,
    "Qwen3_5MoeForConditionalGeneration": _QWEN3_5_MOE,
    "Qwen3_5MoeForCausalLM": _QWEN3_5_MOE,
    "Qwen3NextForCausalLM": _qwen(
        "Qwen3NextMTP", "recurrent.qwen3_next:Qwen3NextMtp", default_count=1
    ),
}
MTP_DRAFTERS = {layer.architecture for layer in MTP_LAYERS.values()}
OTHER_METHODS = 'method "suffix", or a drafter in "model" with no method'


def mtp_layer_of(config: "PreTrainedConfig") -> MtpLayer | None:
    """Returns the record for a checkpoint's architecture, or None if it has no MTP layer."""
    return MTP_LAYERS.get("".join(config.architectures or ()))


def missing_weights_error(checkpoint: str, prefix: str) -> ValueError:
    """Returns the error for a checkpoint that lacks its MTP layer."""
    return ValueError(
        f"{checkpoint} has no MTP weights: no name starts with {prefix!r}. Fine-tuning and "
        'quantizing often drop them. Name a checkpoint that has them in "model", such as the '
        f"original one, or use {OTHER_METHODS}."
    )
