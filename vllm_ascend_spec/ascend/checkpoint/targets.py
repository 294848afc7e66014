"""The tensors that a whole model of a supported family reads, and those of its MTP layer.

Where publishers save a part in more than one way, the names in the files decide which is expected.
"""

import itertools
import re

from transformers import PreTrainedConfig
from vllm.config import ModelConfig

from vllm_ascend_spec.ascend.attention.latent.sharing import is_sparse, sharing_layers
from vllm_ascend_spec.ascend.families import FAMILIES, Family
from vllm_ascend_spec.ascend.quantization.formats.base import (
    MTP_MATRIX,
    TEXT_PREFIX,
    VISION_PREFIXES,
)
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
from vllm_ascend_spec.speculation.methods.mtp.layers import MTP_LAYERS

_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
# transformers' names -> those of Mistral's own format, which vLLM prefers where a model has both.
_AS_MISTRAL = {
    r"^model\.embed_tokens": "tok_embeddings",
    r"^model\.": "",
    r"^lm_head": "output",
    r"self_attn\.([qkvo])_proj": r"attention.w\1",
    r"mlp\.gate_proj": "feed_forward.w1",
    r"mlp\.down_proj": "feed_forward.w2",
    r"mlp\.up_proj": "feed_forward.w3",
    r"input_layernorm": "attention_norm",
    r"post_attention_layernorm": "ffn_norm",
}


def _attention(model: ModelConfig, family: Family) -> Shapes:
    config = model.hf_text_config
    head_size = model.get_head_size()
    has_bias = getattr(config, "attention_bias", False) or getattr(config, "bias", False)
    # `biased` holds the letter of each projection that has a bias, out of "qkvo".
    biased = family.attention_bias * bool(has_bias) + "qkv" * family.qkv_bias
    if "o" in family.attention_bias and hasattr(config, "qkv_bias"):  # Llama's class obeys it.
        biased = "o" * bool(has_bias) + "qkv" * bool(config.qkv_bias or family.qkv_bias)
    is_gated = family.gated_queries and getattr(config, "attn_output_gate", True)
    shapes = attention(model, config.hidden_size, biased, is_gated)
    if family.qk_norm == "whole":
        for letter in "qk":
            size = shapes[f"self_attn.{letter}_proj.weight"][0]
            shapes |= norms(size, f"self_attn.{letter}_norm")
    elif family.qk_norm == "by head" or getattr(config, "use_qk_norm", False):
        shapes |= norms(head_size, "self_attn.q_norm", "self_attn.k_norm")
    return shapes


def _latent_attention(config: PreTrainedConfig, has_indexer: bool) -> Shapes:
    hidden, heads, rank = config.hidden_size, config.num_attention_heads, config.q_lora_rank
    latent, plain, rope = config.kv_lora_rank, config.qk_nope_head_dim, config.qk_rope_head_dim
    if rank is None:
        shapes = linear("q_proj", heads * (plain + rope), hidden)
    else:
        shapes = linear("q_a_proj", rank, hidden) | norms(rank, "q_a_layernorm")
        shapes |= linear("q_b_proj", heads * (plain + rope), rank)
    shapes |= linear("kv_a_proj_with_mqa", latent + rope, hidden) | norms(latent, "kv_a_layernorm")
    shapes |= linear("kv_b_proj", heads * (plain + config.v_head_dim), latent)
    shapes |= linear("o_proj", hidden, heads * config.v_head_dim)
    if has_indexer:
        size, heads = config.index_head_dim, config.index_n_heads
        indexer = linear("wq_b", heads * size, rank) | linear("wk", size, hidden)
        indexer |= {"k_norm.weight": (size,), "k_norm.bias": (size,)}
        shapes |= under("indexer.", indexer | linear("weights_proj", heads, hidden))
    return under("self_attn.", shapes)


def _gated_delta_net(config: PreTrainedConfig) -> Shapes:
    heads = config.linear_num_value_heads
    hidden = config.hidden_size
    values = heads * config.linear_value_head_dim
    convolved = 2 * config.linear_num_key_heads * config.linear_key_head_dim + values
    outputs = {"qkv": convolved, "z": values, "b": heads, "a": heads}
    if config.model_type == "qwen3_next":
        outputs = {"qkvz": convolved + values, "ba": 2 * heads}
    shapes: Shapes = {f"in_proj_{name}.weight": (size, hidden) for name, size in outputs.items()}
    shapes["conv1d.weight"] = (convolved, 1, config.linear_conv_kernel_dim)
    shapes |= {"A_log": (heads,), "dt_bias": (heads,)}
    shapes |= norms(config.linear_value_head_dim, "norm") | linear("out_proj", hidden, values)
    return under("linear_attn.", shapes)


def _has_experts(model: ModelConfig, index: int) -> bool:
    config = model.hf_text_config
    return (
        model.is_moe
        and index >= getattr(config, "first_k_dense_replace", 0)
        and index not in (getattr(config, "mlp_only_layers", None) or ())
        and index % getattr(config, "moe_layer_freq", 1) == 0
        and (index + 1) % getattr(config, "decoder_sparse_step", 1) == 0
    )


def _routed_experts(block: str, model: ModelConfig, weights: Weights) -> Shapes:
    """Returns the experts' tensors, stacked or one by one, as the module `block` saves them."""
    config = model.hf_text_config
    count = model.get_num_experts()
    hidden = config.hidden_size
    inner = getattr(config, "moe_intermediate_size", None) or config.intermediate_size
    stacked = (count, 2 * inner, hidden), (count, hidden, inner)
    for names in (
        ("experts.gate_up_proj", "experts.down_proj"),
        ("input_linear.weight", "output_linear.weight"),  # Granite's
    ):
        is_stacked = any(f"{block}.{name}" in weights for name in names)
        if is_stacked and not weights.has_module(f"{block}.experts.0"):
            return dict(zip(names, stacked, strict=True))
    expert = mlp(hidden, inner)
    if any(weights.has_module(f"{block}.experts.0.w{number}") for number in "123"):
        expert = mlp(hidden, inner, names=("w1", "w3", "w2"))
    return {f"experts.{n}.{name}": shape for n in range(count) for name, shape in expert.items()}


def _moe_block(layer: str, model: ModelConfig, family: Family, weights: Weights) -> Shapes:
    config = model.hf_text_config
    count = model.get_num_experts()
    hidden = config.hidden_size
    name = "block_sparse_moe" if weights.has_module(f"{layer}block_sparse_moe") else "mlp"
    shapes = _routed_experts(layer + name, model, weights)
    routers = ("router.layer", "router", "gate")
    default = routers[0] if "input_linear.weight" in shapes else routers[-1]
    router = next((each for each in routers if f"{layer}{name}.{each}.weight" in weights), default)
    shapes |= linear(router, count, hidden)
    if family.router_bias and getattr(config, "use_routing_bias", True):
        shapes[family.router_bias] = (count,)
    if width := getattr(config, "shared_expert_intermediate_size", 0):  # as Qwen names it
        shapes |= under("shared_expert.", mlp(hidden, width))
        shapes |= linear("shared_expert_gate", 1, hidden)
    if shared := getattr(config, "n_shared_experts", 0):  # as GLM and DeepSeek name it
        shapes |= under("shared_experts.", mlp(hidden, shared * config.moe_intermediate_size))
    return under(f"{name}.", shapes)


def _fused_as_saved(shapes: Shapes, weights: Weights) -> Shapes:
    """Fuses the expected projections that the checkpoint saves fused, which vLLM loads too."""
    for fused, parts in _FUSED.items():
        for first in [name for name in shapes if name.split(".")[-2] == parts[0]]:
            names = [first.replace(parts[0], part) for part in parts]
            whole = first.replace(parts[0], fused)
            if whole in weights and not any(name in weights for name in names):
                part_shapes = [shapes.pop(name) for name in names]
                shapes[whole] = (sum(shape[0] for shape in part_shapes), *part_shapes[0][1:])
    return shapes


def _decoder_layer(prefix: str, index: int, model: ModelConfig, weights: Weights) -> Shapes:
    """Returns one decoder layer's tensors. An MTP layer has the index after the target's last."""
    config = model.hf_text_config
    family = FAMILIES[model.architectures[0]]
    kinds = config.layer_types if family.recurrent else ()
    if family.latent:
        shapes = _latent_attention(
            config, is_sparse(config) and index not in sharing_layers(config)
        )
    elif index < len(kinds) and kinds[index] == "linear_attention":
        shapes = _gated_delta_net(config)
    else:
        shapes = _attention(model, family)
    shapes |= norms(config.hidden_size, "input_layernorm", "post_attention_layernorm")
    if _has_experts(model, index):
        shapes |= _moe_block(prefix, model, family, weights)
    else:
        has_bias = family.mlp_bias and getattr(config, "mlp_bias", False)
        shapes |= under("mlp.", mlp(config.hidden_size, config.intermediate_size, has_bias))
    return _fused_as_saved(under(prefix, shapes), weights)


def _spare_prefixes(model: ModelConfig, weights: Weights) -> tuple[str, ...]:
    """Returns the prefixes of what is published beside the model: MTP layers, a vision tower."""
    config = model.hf_text_config
    layer = MTP_LAYERS.get(model.architectures[0])
    depth = config.num_hidden_layers
    prefixes = [*VISION_PREFIXES, MTP_MATRIX]
    # A checkpoint may have an indexer in a layer that shares another's.
    prefixes += [f"model.layers.{index}.self_attn.indexer." for index in sharing_layers(config)]
    # MiniMax's config declares MTP modules, which vLLM would skip under these names.
    prefixes += [f"model.layers.{depth + n}." for n in range(getattr(config, "num_mtp_modules", 0))]
    if layer and "{depth}" not in layer.prefix:
        prefixes.append(layer.prefix.removesuffix("0."))
    elif layer:
        # These MTP layers are numbered after the decoder layers. Only their projection and norms
        # distinguish them from a decoder layer that a wrong config leaves out.
        for prefix in (layer.prefix.format(depth=index) for index in itertools.count(depth)):
            if not any(weights.has_module(prefix + part) for part in (layer.mixer, *layer.norms)):
                break
            prefixes.append(prefix)
    return tuple(prefixes)


def _as_mistral(shapes: Shapes) -> Shapes:
    for pattern, spelling in _AS_MISTRAL.items():
        shapes = {re.sub(pattern, spelling, name): shape for name, shape in shapes.items()}
    return shapes


def whole_model(model: ModelConfig, weights: Weights) -> Expected:
    """Returns the tensors of a target or of a draft model."""
    config = model.hf_text_config
    outer = TEXT_PREFIX if weights.has_module(f"{TEXT_PREFIX}model") else ""  # as Kimi-K2.5 has
    inner = TEXT_PREFIX if weights.has_module("model.language_model") else ""  # as Qwen3.5 has
    root = f"{outer}model.{inner}"
    table = (config.vocab_size, config.hidden_size)
    required = {f"{root}embed_tokens.weight": table} | norms(config.hidden_size, f"{root}norm")
    for index in range(config.num_hidden_layers):
        required |= _decoder_layer(f"{root}layers.{index}.", index, model, weights)
    optional: Shapes = {}
    is_tied = getattr(model.hf_config, "tie_word_embeddings", False)
    (optional if is_tied else required)[f"{outer}lm_head.weight"] = table
    if weights.has_module("layers.0.attention"):
        required, optional = _as_mistral(required), _as_mistral(optional)
    return Expected(required, optional, _spare_prefixes(model, weights))


def mtp_layer(target: ModelConfig, weights: Weights) -> Expected:
    """Returns the tensors of an MTP layer, which vLLM builds from the target's config."""
    config = target.hf_text_config
    layer = MTP_LAYERS[target.architectures[0]]
    prefix = layer.prefix_in(config)
    hidden = config.hidden_size
    required = _decoder_layer(prefix + layer.block, config.num_hidden_layers, target, weights)
    required |= under(prefix, norms(hidden, *layer.norms) | linear(layer.mixer, hidden, 2 * hidden))
    tables = (prefix + name for name in (layer.embedding, layer.head) if name)
    return Expected(required, dict.fromkeys(tables, (config.vocab_size, hidden)))
