"""DFlash and DSpark as their papers give them, with no cache and no vLLM, and untrained heads.

They work on a checkpoint's dict of weights, so they serve both to train and as references.
"""

from dataclasses import dataclass

import torch
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

from tests.support import checkpoints


@dataclass(frozen=True)
class Head:
    """What a config.json means to its publisher."""

    sizes: dict
    reads: list  # of the target's states, where 1 is its first layer's output
    mask: int
    from_anchor: bool  # a row predicts the token after it, and not its own
    sliding_is_causal: bool

    @classmethod
    def of(cls, config):
        if sizes := config.get("transformer_layer_config"):  # speculators
            own = ("aux_hidden_state_layer_ids", "mask_token_id", "sample_from_anchor")
            return cls(sizes, *map(config.get, own), not config["sliding_window_non_causal"])
        own = config.get("dflash_config", config)  # z-lab and SpecForge, or DeepSpec
        from_anchor = own is config or own.get("projector_type") == "dspark"
        reads = [layer + 1 for layer in own["target_layer_ids"]]
        return cls(config, reads, own["mask_token_id"], from_anchor, True)


def _rotate(x, places, theta):
    angles = places[:, None] * theta ** (-torch.arange(0, x.shape[-1], 2) / x.shape[-1])
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)


def backbone(w, head, states, anchors, embeddings, causal=False):
    """[texts, blocks, rows, hidden], from the target's [texts, places, reads * hidden].

    `anchors` has the place of each block's first row. A block sees the states before it, and
    itself.
    """
    sizes, (blocks, rows) = head.sizes, embeddings.shape[1:3]
    theta = sizes.get("rope_parameters", sizes)["rope_theta"]

    def norm(x, name):
        return rms_norm(x, x.shape[-1:], w[f"{name}.weight"], sizes["rms_norm_eps"])

    def times(x, name):
        return linear(x, w[f"{name}.weight"], w.get(f"{name}.bias"))

    def by_head(x, name):
        return times(x, name).unflatten(-1, (-1, sizes["head_dim"])).transpose(1, 2)

    context, x = norm(times(states, "fc"), "hidden_norm"), embeddings.flatten(1, 2)
    past, places = torch.arange(context.shape[1]), (anchors[:, None] + torch.arange(rows)).flatten()
    block, key_places = torch.arange(blocks).repeat_interleave(rows), torch.cat([past, places])
    visible = torch.cat([past < anchors[block, None], block == block[:, None]], dim=1)
    back = places[:, None] - key_places
    for index, kind in enumerate(sizes["layer_types"]):
        layer, slides = f"layers.{index}.", kind == "sliding_attention"
        seen = visible & (back < sizes["sliding_window"]) if slides else visible
        if causal or (slides and head.sliding_is_causal):
            seen = seen & (back >= 0)
        own, attention = norm(x, layer + "input_layernorm"), layer + "self_attn."
        both = torch.cat([context, own], dim=1)
        q = _rotate(norm(by_head(own, attention + "q_proj"), attention + "q_norm"), places, theta)
        k = norm(by_head(both, attention + "k_proj"), attention + "k_norm")
        k, v = _rotate(k, key_places, theta), by_head(both, attention + "v_proj")
        mixed = scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)
        x = x + times(mixed.transpose(1, 2).flatten(2), attention + "o_proj")
        own = norm(x, layer + "post_attention_layernorm")
        gate, up = (times(own, f"{layer}mlp.{name}_proj") for name in ("gate", "up"))
        x = x + times(silu(gate) * up, layer + "mlp.down_proj")
    return norm(x, "norm").unflatten(1, (blocks, rows))


def markov_bias(w, before):
    """DSpark's term for the token before each draft."""
    if "markov_head.markov_w1.weight" not in w:
        return 0
    return linear(w["markov_head.markov_w1.weight"][before], w["markov_head.markov_w2.weight"])


def drafts(config, w, target, states, known, count, best):
    """`states` are the target's, of every known token but the last."""
    head, tokens = Head.of(config), [known[-1]]
    block = tokens + [head.mask] * (count - head.from_anchor)
    embeddings = w.get("embed_tokens.weight", target.model.embed_tokens.weight)[block]
    read = torch.cat([states[layer] for layer in head.reads], dim=-1)
    rows = backbone(w, head, read, torch.tensor([len(known) - 1]), embeddings[None, None])
    for row in rows[0, 0, -count:]:
        logits = linear(row, w.get("lm_head.weight", target.lm_head.weight))
        logits = (logits + markov_bias(w, tokens[-1]))[: target.config.vocab_size]
        tokens.append(best(logits, tokens=torch.arange(len(logits)) + w.get("d2t", 0)))
    return tokens[1:]


def random_weights(sizes, reads, gain):
    hidden, inner, head = sizes["hidden_size"], sizes["intermediate_size"], sizes["head_dim"]
    queries, keys = (sizes[f"num_{n}_heads"] * head for n in ("attention", "key_value"))
    layer = {"self_attn.q_proj": (queries, hidden), "self_attn.o_proj": (hidden, queries)}
    layer |= {f"self_attn.{name}_proj": (keys, hidden) for name in "kv"}
    layer |= {f"self_attn.{name}_norm": (head,) for name in "qk"}
    layer |= {f"mlp.{name}_proj": (inner, hidden) for name in ("gate", "up")}
    layer |= {"mlp.down_proj": (hidden, inner)}
    layer |= {f"{name}_layernorm": (hidden,) for name in ("input", "post_attention")}
    shapes = {"fc": (hidden, reads * hidden), "hidden_norm": (hidden,), "norm": (hidden,)}
    for index in range(len(sizes["layer_types"])):
        shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    return {
        f"{name}.weight": torch.randn(shape) * gain * shape[1] ** -0.5
        if shape[1:]
        else 1 + 0.2 * gain * torch.randn(shape)
        for name, shape in shapes.items()
    }


def as_speculators(method, sizes, reads, mask, drafted, count, **own):
    """The config.json that the library saves."""
    from_anchor = method == "dspark"
    proposal = {"proposal_type": "greedy", "speculative_tokens": count}
    return {
        "architectures": [{"dflash": "DFlashDraftModel", "dspark": "DSparkDraftModel"}[method]],
        "speculators_model_type": method,
        "speculators_config": {
            "algorithm": method,
            "proposal_methods": [proposal],
            "verifier": {"name_or_path": "some/target", "architectures": ["LlamaForCausalLM"]},
        },
        "transformer_layer_config": sizes,
        "aux_hidden_state_layer_ids": reads,
        "mask_token_id": mask,
        "draft_vocab_size": drafted,
        "block_size": count + (not from_anchor),
        "sample_from_anchor": from_anchor,
        "sliding_window_non_causal": False,
    } | own


TARGET = "small-vocabulary"
_VOCAB, _RANK, _MASK, _DRAFTS = 512, 16, 500, 7
_SIZES = {"model_type": "qwen3", "vocab_size": _VOCAB, "hidden_size": 128, "head_dim": 64}
_SIZES |= {"intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
_SIZES |= {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2, "hidden_act": "silu"}
_SIZES |= {"max_position_embeddings": 1024, "rms_norm_eps": 1e-6, "tie_word_embeddings": False}
_SIZES |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e3}}
_SLIDING = _SIZES | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 12}
_SLIDING |= {"use_sliding_window": True}
_READS = {"target_layer_ids": [0, 1], "mask_token_id": _MASK}
_Z_LAB = {"architectures": ["DFlashDraftModel"], "block_size": _DRAFTS + 1, "dflash_config": _READS}
_Z_LAB |= {"auto_map": {"AutoModel": "dflash.DFlashDraftModel"}, "num_target_layers": 2}
_DEEPSPEC = _SIZES | _READS | {"architectures": ["Qwen3DSparkModel"], "block_size": _DRAFTS}
_MARKOV = {"markov_rank": _RANK, "markov_head_type": "vanilla"}
_MARKOV |= {"enable_confidence_head": True, "confidence_head_with_markov": True}
# The publisher and the method -> config.json
LAYOUTS = {
    "z-lab dflash": _SIZES | _Z_LAB,
    "z-lab sliding dflash": _SLIDING | _Z_LAB | {"attention_bias": True},
    "DeepSpec dflash": _DEEPSPEC | {"markov_rank": 0, "enable_confidence_head": False},
    "DeepSpec dspark": _DEEPSPEC | _MARKOV,
    "DeepSpec padded dspark": _DEEPSPEC | _MARKOV | {"vocab_size": _VOCAB + 64},
    "speculators dflash": as_speculators("dflash", _SLIDING, [0, 2], _MASK, 100, _DRAFTS),
    "speculators dspark": as_speculators(
        "dspark",
        _SLIDING,
        [1, 2],
        _MASK,
        100,
        _DRAFTS,
        **_MARKOV | {"sliding_window_non_causal": True},
    ),
}


def _write_tiny(folder, config):
    torch.manual_seed(0)
    sizes = Head.of(config).sizes
    vocab, hidden, w = sizes["vocab_size"], sizes["hidden_size"], random_weights(sizes, 2, 1.0)
    drafted = config.get("draft_vocab_size", vocab)
    for name, weight in list(w.items()) if sizes.get("attention_bias") else ():
        if "self_attn" in name and "proj" in name:
            w[name.replace("weight", "bias")] = 0.1 * torch.randn(len(weight))
    if "dflash_config" not in config:  # z-lab's heads borrow these
        w["embed_tokens.weight"] = 0.1 * torch.randn(vocab, hidden)
        w["lm_head.weight"] = 0.1 * torch.randn(drafted, hidden)
    if drafted < vocab:
        w["d2t"] = 3 * torch.arange(drafted)
        w["t2d"] = torch.isin(torch.arange(vocab), 4 * torch.arange(drafted))
    if config.get("markov_rank"):
        w["markov_head.markov_w1.weight"] = 0.5 * torch.randn(vocab, _RANK)
        w["markov_head.markov_w2.weight"] = 0.3 * torch.randn(drafted, _RANK)
        w["confidence_head.proj.weight"] = torch.randn(1, hidden + _RANK)
        w["confidence_head.proj.bias"] = torch.zeros(1)
    checkpoints.write(folder, config, w)


def tiny(layout):
    """An untrained head for the tiny target."""
    name = f"tiny-{layout.replace(' ', '-')}"
    return checkpoints.cached_folder(name, lambda to: _write_tiny(to, LAYOUTS[layout]), __file__)
