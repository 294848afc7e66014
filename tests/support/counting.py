"""A target that counts, and EAGLE heads that are exactly right about it if they load as meant.

A token's embedding is one-hot, and each of the target's layers moves the one a place on. So every
layer's state is another, and a head that reads a wrong one is always wrong.
"""

import torch

from tests.support import checkpoints

SIZE, DEPTH, HEADS = 128, 6, 4
EYE = torch.eye(SIZE)
CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": SIZE,
    "hidden_size": SIZE,
    "intermediate_size": SIZE,
    "num_hidden_layers": 1,
    "num_attention_heads": HEADS,
    "num_key_value_heads": HEADS,
    "max_position_embeddings": 1024,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}
# A head with a bias adds this to its state, which drowns the token, and the bias takes it away.
_NOISE = 10 * EYE[0]


def _move(places):
    return EYE.roll(places, dims=0)


def _layer(prefix, places, inputs=SIZE, value_bias=False):
    w = {f"self_attn.{name}_proj.weight": torch.zeros(SIZE, inputs) for name in "qkv"}
    w |= {"self_attn.o_proj.weight": EYE, "mlp.down_proj.weight": (_move(places) - EYE) / SIZE}
    w |= {f"mlp.{name}_proj.weight": EYE for name in ("gate", "up")}
    w |= {f"{name}_layernorm.weight": torch.ones(SIZE) for name in ("input", "post_attention")}
    if value_bias:
        # The first half of EAGLE-3's input is a normed embedding.
        w["self_attn.v_proj.weight"][:, :SIZE] = _NOISE[:, None] / SIZE ** (0.5 * (inputs > SIZE))
        w |= {f"self_attn.{name}_proj.bias": -_NOISE for name in "qkv"}
    return {prefix + name: weight for name, weight in w.items()}


def write_target(folder):
    w = {"model.embed_tokens.weight": EYE, "lm_head.weight": EYE}
    w["model.norm.weight"] = torch.ones(SIZE) / SIZE**0.5
    for index in range(DEPTH):
        w |= _layer(f"model.layers.{index}.", 1)
    checkpoints.write(folder, CONFIG | {"num_hidden_layers": DEPTH}, w)
    checkpoints._copy_tokenizer(folder)
    checkpoints._cut_tokenizer(folder, SIZE)


def target():
    return checkpoints.cached_folder("counting", write_target, __file__)


def reply(token, length):
    return [(token + DEPTH * step) % SIZE for step in range(1, length + 1)]


def eagle(fc_bias=False, value_bias=False):
    w = _layer("layers.0.", DEPTH, value_bias=value_bias)
    del w["layers.0.input_layernorm.weight"]
    noise = _NOISE[:, None] * fc_bias
    w["fc.weight"] = torch.cat([0 * EYE, EYE + noise], dim=1)
    return w | ({"fc.bias": -_NOISE} if fc_bias else {})


def eagle3(layers, value_bias=False, fc_bias=False):
    """`layers` count as in vLLM: 1 is the first layer's output."""
    w = _layer("midlayer.", DEPTH, 2 * SIZE, value_bias)
    w |= {name: torch.ones(SIZE) for name in ("midlayer.hidden_norm.weight", "norm.weight")}
    moves = torch.cat([_move(DEPTH - layer) for layer in layers], dim=1)
    w["fc.weight"] = (moves + _NOISE[:, None] * fc_bias) / len(layers)
    return w | {"lm_head.weight": EYE} | ({"fc.bias": -_NOISE} if fc_bias else {})


def _write_dspark(folder):
    """Its Markov head counts. But a row that sees no mask drafts its own token again, and under a
    causal mask the first row sees none."""
    w = _layer("layers.0.", 0) | {
        f"layers.0.self_attn.{n}_norm.weight": torch.ones(32) for n in "qk"
    }
    w["layers.0.self_attn.v_proj.weight"][0, 0] = 100  # token 0 is the mask
    w |= {name: torch.ones(SIZE) for name in ("hidden_norm.weight", "norm.weight")}
    w |= {"fc.weight": 0 * EYE, "lm_head.weight": EYE * (1 - EYE[0])}
    w |= {"markov_head.markov_w1.weight": EYE, "markov_head.markov_w2.weight": _move(DEPTH)}
    own = {"architectures": ["Qwen3DSparkModel"], "model_type": "qwen3", "head_dim": 32}
    own |= {"block_size": 3, "mask_token_id": 0, "target_layer_ids": [0], "markov_rank": SIZE}
    checkpoints.write(folder, CONFIG | own, w)


def dspark():
    return checkpoints.cached_folder("counting-dspark", _write_dspark, __file__)
