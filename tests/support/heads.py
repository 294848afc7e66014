"""EAGLE, EAGLE-3, MTP and the MLP speculator as their papers give them: no cache, no vLLM.

They work on a checkpoint's dict of weights, so they serve both to train and as references.
"""

import math
from typing import NamedTuple

import torch
from torch.nn.functional import gelu, linear, rms_norm, scaled_dot_product_attention, silu

AUX_LAYERS = (2, 15, 27)


class Shape(NamedTuple):
    head_size: int = 64
    epsilon: float = 1e-5
    theta: float = 1e5
    norm_before_residual: bool = False  # of EAGLE-3's state, as `speculators` may train it
    norm_output: bool = False  # EAGLE-3's next state is the final norm's output


SMOL = Shape()


def _norm(x, weight, epsilon):
    return rms_norm(x, x.shape[-1:], weight, epsilon)


def _rotate(x, theta):
    places, size = x.shape[-2:]
    angles = torch.arange(places)[:, None] * theta ** (-torch.arange(0, size, 2) / size)
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)


def _decoder_layer(w, prefix, x, residual, shape):
    q, k, v = (
        linear(x, w[f"{prefix}self_attn.{name}_proj.weight"])
        .unflatten(-1, (-1, shape.head_size))
        .transpose(1, 2)
        for name in "qkv"
    )
    q, k = _rotate(q, shape.theta), _rotate(k, shape.theta)
    mixed = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    x = residual + linear(mixed.transpose(1, 2).flatten(2), w[f"{prefix}self_attn.o_proj.weight"])
    normed = _norm(x, w[f"{prefix}post_attention_layernorm.weight"], shape.epsilon)
    gate, up = (linear(normed, w[f"{prefix}mlp.{name}_proj.weight"]) for name in ("gate", "up"))
    return x + linear(silu(gate) * up, w[f"{prefix}mlp.down_proj.weight"])


def eagle(w, features, next_embeddings, shape=SMOL):
    """The next feature at each place."""
    x = linear(torch.cat([next_embeddings, features], dim=-1), w["fc.weight"], w.get("fc.bias"))
    return _decoder_layer(w, "layers.0.", x, x, shape)


def eagle3_input(w, states, shape=SMOL):
    """The first state at each place, from the target's layers side by side."""
    if "input_norm.weight" in w:
        states = _norm(states, w["input_norm.weight"], shape.epsilon)
    return linear(states, w["fc.weight"])


def eagle3(w, states, next_embeddings, shape=SMOL):
    """The next state at each place, and its logits over the draft vocabulary."""
    embeddings = _norm(next_embeddings, w["midlayer.input_layernorm.weight"], shape.epsilon)
    normed = _norm(states, w["midlayer.hidden_norm.weight"], shape.epsilon)
    x, residual = (
        torch.cat([embeddings, normed], -1),
        normed if shape.norm_before_residual else states,
    )
    states = _decoder_layer(w, "midlayer.", x, residual, shape)
    normed = _norm(states, w["norm.weight"], shape.epsilon)
    return normed if shape.norm_output else states, linear(normed, w["lm_head.weight"])


def mtp(w, states, next_embeddings, shape=SMOL):
    """The next normalised state at each place, in MiMo's layout."""
    parts = ((states, "hidden_layernorm.weight"), (next_embeddings, "token_layernorm.weight"))
    x = torch.cat([_norm(part, w[name], shape.epsilon) for part, name in parts], dim=-1)
    x = linear(x, w["input_proj.weight"])
    x = _decoder_layer(w, "", _norm(x, w["input_layernorm.weight"], shape.epsilon), x, shape)
    return _norm(x, w["final_layernorm.weight"], shape.epsilon)


def mlp_stage(w, config, stage, state, tokens):
    """The next state, and its logits."""
    own = 0 if config["tie_weights"] else stage
    projection = min(stage, 1) if config["tie_weights"] else stage
    if stage == 0 and config["scale_input"]:
        state = _norm(state, None, 1e-6) / math.sqrt(2)
    size = config["inner_dim"] or config["emb_dim"]
    state_weight = 0.5 ** (0.5 / config["n_predict"])
    token_weight = math.sqrt((1 - state_weight**2) * size / 2)
    mixed = state_weight * linear(state, w[f"speculator.proj.{projection}.weight"])
    mixed = mixed + token_weight * w[f"speculator.emb.{own}.weight"][tokens]
    state = _norm(mixed, w[f"speculator.ln.{own}.weight"], 1e-6) + w[f"speculator.ln.{own}.bias"]
    return gelu(state), linear(gelu(state), w[f"speculator.head.{own}.weight"])
