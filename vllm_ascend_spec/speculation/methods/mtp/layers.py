"""One record a family whose checkpoints hold a multi-token prediction (MTP) layer.

Such a layer mixes the target's last state with the next token's embedding, and runs one more
decoder layer of its family on that.
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class MtpLayer:
    architecture: str  # vLLM's name for the drafter
    model_class: str | None  # under models/, if vLLM's own will not do
    prefix: str  # of its weights' names. {depth} is the target's number of layers
    # After that prefix:
    mixer: str
    norms: tuple[str, ...]  # of the embedding, the state and the output
    block: str = ""  # the decoder layer
    embedding: str | None = None  # a checkpoint may give the layer its own of these two
    head: str | None = None
    count_key: str = "num_nextn_predict_layers"  # of config.json
    usual_count: int | None = None  # where the published config.json has no such key

    def prefix_in(self, config: Any) -> str:
        return self.prefix.format(depth=config.num_hidden_layers)


def _qwen(architecture: str, model_class: str, **own: Any) -> MtpLayer:
    norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    return MtpLayer(architecture, model_class, "mtp.", "fc", norms, "layers.0.", **own)


_QWEN3_5 = _qwen("Qwen3_5MTP", "qwen3_5:Qwen3_5Mtp", count_key="mtp_num_hidden_layers")
_QWEN3_5_MOE = _qwen("Qwen3_5MoeMTP", "qwen3_5:Qwen3_5MoeMtp", count_key="mtp_num_hidden_layers")

# By the target's architecture.
MTP_LAYERS = {
    "MiMoForCausalLM": MtpLayer(
        "MiMoMTPModel",
        "mtp:MiMoMtp",
        prefix="model.mtp_layers.0.",
        mixer="input_proj",
        norms=("token_layernorm", "hidden_layernorm", "final_layernorm"),
    ),
    "Glm4MoeForCausalLM": MtpLayer(
        "Glm4MoeMTPModel",
        "mtp:Glm4MoeMtp",
        prefix="model.layers.{depth}.",
        mixer="eh_proj",
        norms=("enorm", "hnorm", "shared_head.norm"),
        embedding="embed_tokens.weight",
        head="shared_head.head.weight",
    ),
    "Qwen3_5ForConditionalGeneration": _QWEN3_5,
    "Qwen3_5ForCausalLM": _QWEN3_5,
    "Qwen3_5MoeForConditionalGeneration": _QWEN3_5_MOE,
    "Qwen3_5MoeForCausalLM": _QWEN3_5_MOE,
    "Qwen3NextForCausalLM": _qwen("Qwen3NextMTP", "qwen3_next:Qwen3NextMtp", usual_count=1),
}
MTP_DRAFTERS = {layer.architecture for layer in MTP_LAYERS.values()}
OTHER_METHODS = 'method "suffix", or a drafter in "model" with no method'


def mtp_layer_of(config: Any) -> MtpLayer | None:
    """Of a config.json."""
    return MTP_LAYERS.get("".join(config.architectures or ()))


def no_weights(checkpoint: str, prefix: str) -> ValueError:
    return ValueError(
        f"{checkpoint} has no MTP weights: no name starts with {prefix!r}. Fine-tuning and "
        'quantizing often drop them. Name a checkpoint that has them in "model", such as the '
        f"original one, or use {OTHER_METHODS}."
    )
