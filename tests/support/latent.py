"""What the tests of latent attention share, and int8 caches in transformers' models."""

from functools import partial

import torch
from scipy.linalg import hadamard

INT8_LATENTS = {"kv_cache_dtype": "int8"}
INT8_KEYS = {"attention_config": {"indexer_kv_dtype": "int8"}}
INT8_CACHES = INT8_LATENTS | INT8_KEYS


def _rounded(values, scale_type=torch.float32):
    """Returns the values as int8 holds them, with one scale for each 128."""
    tiles = values.unflatten(-1, (-1, 128))
    scales = tiles.abs().amax(dim=-1, keepdim=True) / 127
    return ((tiles / scales).round() * scales.to(scale_type)).flatten(-2)


def _turned(heads, positions, config):
    """Returns [tokens, heads, 128] with the first 64 values turned, each in its own place."""
    cos, sin = (each[0, :, None, :32] for each in positions)
    is_interleaved = getattr(config, "indexer_rope_interleave", False)
    pairs = (slice(0, 64, 2), slice(1, 64, 2)) if is_interleaved else (slice(32), slice(32, 64))
    first, second, turned = heads[..., pairs[0]], heads[..., pairs[1]], heads.clone()
    turned[..., pairs[0]] = first * cos - second * sin
    turned[..., pairs[1]] = second * cos + first * sin
    return turned


def _choose_by_int8_keys(indexer, hidden_states, q_resid, position_embeddings, *others, **named):
    """Takes the arguments of transformers' indexer, for one whole text."""
    states, query_latents, positions = hidden_states, q_resid, position_embeddings
    rotation = torch.tensor(hadamard(128)).float() / 128**0.5
    heads = indexer.wq_b(query_latents[0]), indexer.k_norm(indexer.wk(states[0]))
    query, keys = (
        _rounded(
            _turned(h.unflatten(1, (-1, 128)), positions, indexer.config) @ rotation, torch.half
        )
        for h in heads
    )
    weights = indexer.weights_proj(states[0]).half().float()
    scores = ((query @ keys[:, 0].T).relu() * weights[..., None]).sum(dim=1)
    scores = scores.where(torch.ones_like(scores).tril().bool(), -torch.inf)
    best, chosen = scores.topk(min(indexer.index_topk, len(scores)))
    return chosen.where(best.isfinite(), chosen[:, :1])[None].int()  # An early row sees fewer.


def with_int8_caches(model, latents=True, keys=True):
    for layer in model.model.layers:
        attention = layer.self_attn
        if latents:
            attention.kv_a_layernorm.register_forward_hook(lambda norm, x, out: _rounded(out))
        if keys and attention.indexer is not None:
            attention.indexer.forward = partial(_choose_by_int8_keys, attention.indexer)
    return model
