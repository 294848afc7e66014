"""Tiny DeepSeek-V3, GLM-5, Qwen3.5 and Qwen3, and their drafters, under the published names.

Random weights leave near ties, which a rounding error decides, and no head guesses such a model. So
the weights are set by hand, and every family computes this:

- Each token stands for one of 32 symbols, and a reply consists of the 32 tokens of `ALPHABET`.
- The next symbol is the `USUAL` successor of the last, unless exactly two of four clues are set.
  Then it is the `OTHER` one. That happens 3 times in 8, and a drafter always guesses the usual one.
- A clue is a mark of an earlier token: of those 1 and 4 places back (in Qwen3.5, of two that the
  recurrent state remembers), of the one 17 places back, and of one that is sought by its content
  in the whole context.
- Even the last symbol is read from the cache, as that of the latest key in sight, and under experts
  only one expert knows its successors.

So a wrong length, block, state or route changes tokens, while the best logit leads by about 3. At
temperature 1 its token is drawn about 3 times in 5. The remaining heads and neurons add a little
to the logits, so that these depend on every key.
"""

import re
from functools import partial
from typing import NamedTuple

import torch
from torch.nn.functional import one_hot, pad

from tests.support import checkpoints, mtp

FAMILIES = ("deepseek", "glm5", "qwen3.5", "qwen3")
VOCAB, HIDDEN, SYMBOLS, MASK_TOKEN = 512, 128, 32, 3
ALPHABET = range(48, 80)  # "@", the capitals and five signs, which the tokenizer never merges
_ORDER = torch.randperm(SYMBOLS, generator=torch.Generator().manual_seed(0))
USUAL, OTHER = (_ORDER.roll(-steps)[_ORDER.argsort()] for steps in (1, 12))  # by symbol

# The fields of the residual stream. Each is the matrix that selects it, [its size, HIDDEN].
_FIELDS = torch.eye(HIDDEN).split([SYMBOLS] * 3 + [9, 9, 4, 4, 1, 1, 1, 3])
SYMBOL, READ, NEXT = _FIELDS[:3]  # one-hot: the token's own, the one in the cache, and the answer
CODE, SOUGHT, MARKS = _FIELDS[3:6]  # signs: the token's name, the name that it seeks, and its marks
CLUES, IS_RARE, IS_MASK, ONE = _FIELDS[6:10]
# The stream holds this constant in ONE. It is so large that every row has nearly the same norm.
_LARGE = 32
_RMS = 2.875  # of a row, rounded so that bfloat16 holds the weights below exactly, and those less 1
_KEEPING = torch.full((HIDDEN,), _RMS)  # the weight of a norm that changes nothing
_READING = _KEEPING * (1 - ONE[0] * (1 - 1 / _LARGE))  # and of one that makes ONE 1
_GAIN = 48  # of the scores, so that a head gives one key all its attention
_SHARP = 16  # silu(16 x) / 16 is relu(x) at whole numbers


def _noise(rows, columns, size):
    return size * torch.randn(rows, columns) / columns**0.5


def _rows(matrix, count):
    return pad(matrix, (0, 0, 0, count - len(matrix)))


def _move(successors):
    """Returns the matrix that takes a one-hot symbol to its successor."""
    return one_hot(successors, SYMBOLS).T.float()


def _named(prefix, weights):
    return {prefix + name: weight for name, weight in weights.items()}


def _vocabulary():
    """Returns the embedding and the output layer, which are the same in every family."""
    torch.manual_seed(0)
    tokens = torch.arange(VOCAB)

    def bits(numbers):
        return (numbers[:, None] >> torch.arange(9) & 1) * 2.0 - 1

    # Half of the alphabet has each mark.
    marks = torch.rand(VOCAB // 16, 16, 4).argsort(dim=1).flatten(0, 1) % 2 * 2.0 - 1
    embedding = (
        one_hot((tokens - ALPHABET[0]) % SYMBOLS).float() @ SYMBOL
        + bits(torch.randperm(VOCAB)) @ CODE
        + bits(torch.randperm(VOCAB)) @ SOUGHT
        + marks @ MARKS
        + ((tokens % 32 == 7) * 2.0 - 1)[:, None] * IS_RARE
        + (tokens == MASK_TOKEN)[:, None] * IS_MASK
        + _LARGE * ONE
    )
    head = (torch.rand(VOCAB, SYMBOLS) - 0.5) @ NEXT - 3 / _LARGE * ONE
    head[ALPHABET] += 4.5 * NEXT + 3 / _LARGE * ONE
    return embedding, head


class _Head(NamedTuple):
    """An attention head. With neither `back` nor `seeks`, it attends to all keys alike."""

    writes: torch.Tensor  # [HIDDEN, HIDDEN]; from the key's fields to the query's
    back: int | None = None  # it attends to the key that is nearest to this many places back
    seeks: bool = False  # it attends to the key whose CODE starts most like the query's SOUGHT


def _clue(index, **where):
    return _Head(CLUES[index, :, None] * (MARKS[index] + ONE) / 2, **where)


def _averaging():
    return _Head(NEXT.T @ _noise(SYMBOLS, 9, 0.02) @ CODE)


def _with_readers(back, *others):
    """Adds two heads that each read half of the symbols, one for either rank of two."""
    first, last = (READ[half].T @ SYMBOL[half] for half in torch.arange(SYMBOLS).chunk(2))
    return [_Head(first, back), *others, _Head(last, back)]


def _target_heads(layer):
    if layer == 0:
        return [_clue(0, back=1), _averaging(), _averaging(), _clue(1, back=4)]
    # These readers would rather have the next token's key, so a key too many shows too.
    return _with_readers(-1, _clue(2, back=17), _clue(3, seeks=True))


def _drafter_heads():
    return _with_readers(0, _averaging(), _averaging())


def _turned(theta, size, back, interleaved, among=(0.005, 1), taper=2):
    """Returns the rotary parts of a query and a key whose product peaks `back` places back.

    Only the frequencies `among` take part. The taper makes the product fall steadily from its peak.
    """
    frequencies = theta ** -(torch.arange(0, size, 2) / size)
    used = ((frequencies >= among[0]) & (frequencies <= among[1])).float()
    query = torch.polar(used * (-taper * frequencies).exp(), -back * frequencies)
    pairs = (query.real, query.imag), (used, 0 * used)
    return [torch.stack(pair, dim=int(interleaved)).flatten() for pair in pairs]


_BIT_GAINS = 6 * 2.0 ** torch.arange(9)  # a bit outweighs all the lower ones together


def _grouped_attention(heads, size, rotary, theta, normed=True):
    """Returns the weights of attention with two KV heads, whose values are the stream itself."""
    # The code lies where nothing turns, or in the slowest pairs.
    code = slice(rotary, rotary + 9) if rotary < size else slice(size // 2 - 9, size // 2)
    key = _rows(_turned(theta, rotary, 0, False)[1][:, None] * ONE, size)
    gains = torch.full((size,), float(_GAIN))
    if any(head.seeks for head in heads):
        key[code], gains[code] = CODE, _BIT_GAINS
    queries = torch.zeros(len(heads), size, HIDDEN)
    for query, head in zip(queries, heads, strict=True):
        if head.seeks:
            query[code] = SOUGHT
        elif head.back is not None:
            query[:rotary] = _turned(theta, rotary, head.back, False)[0][:, None] * ONE
    weights = {
        "q_proj.weight": queries.flatten(0, 1) * (1 if normed else _GAIN * size**0.5),
        "k_proj.weight": key.repeat(2, 1),
        "v_proj.weight": torch.eye(size, HIDDEN).repeat(2, 1),
        "o_proj.weight": torch.cat([pad(head.writes, (0, size - HIDDEN)) for head in heads], 1),
    }
    if normed:
        weights["q_norm.weight"] = gains * queries[0].norm()
        weights["k_norm.weight"] = torch.full((size,), float(key.norm()) / size**0.5)
    return weights


def _latent_attention(heads, config, theta):
    """The latents hold only fields that no layer writes, so that their norms are constant."""
    plain, value_size = config["qk_nope_head_dim"], config["v_head_dim"]
    for_queries, for_keys = torch.cat([ONE, SOUGHT]), torch.cat([ONE, SYMBOL, CODE, MARKS])
    queries = torch.zeros(len(heads), plain + 64, HIDDEN)
    for query, head in zip(queries, heads, strict=True):
        if head.seeks:
            query[:9] = _BIT_GAINS[:, None] * SOUGHT
        elif head.back is not None:
            query[plain:] = _GAIN * _turned(theta, 64, head.back, True)[0][:, None] * ONE
    key_and_value = torch.cat([_rows(CODE, plain), torch.eye(value_size, HIDDEN)])
    latent, rope = _rows(for_keys.T @ for_keys, 512), _turned(theta, 64, 0, True)[1][:, None] * ONE
    writes = [pad(head.writes, (0, value_size - HIDDEN)) for head in heads]
    return {
        "q_a_proj.weight": for_queries.T @ for_queries,
        "q_a_layernorm.weight": torch.full((HIDDEN,), (10 / HIDDEN) ** 0.5),
        "q_b_proj.weight": queries.flatten(0, 1) * (plain + 64) ** 0.5,
        "kv_a_proj_with_mqa.weight": torch.cat([latent, rope]),
        "kv_a_layernorm.weight": torch.full((512,), (15 / 512) ** 0.5),
        "kv_b_proj.weight": pad(key_and_value, (0, 512 - HIDDEN)).repeat(len(heads), 1),
        "o_proj.weight": torch.cat(writes, dim=1),
    }


def _indexer(config, theta):
    """Selects the rare tokens, wherever they are, and fills up with the latest ones."""
    heads = config["index_n_heads"]
    query, key = _turned(theta, 64, 0, True, among=(0.002, 0.045), taper=0)
    key = _rows(torch.cat([key[:, None] * ONE, IS_RARE]), 128)
    key[-1] = -key.sum(dim=0)  # The norm subtracts the mean, and so must find none.
    key[-2:] = torch.stack([key[-1] * ONE[0], key[-1] * IS_RARE[0]])
    queries = torch.zeros(heads, 128, HIDDEN)
    queries[0, :64], queries[-1, 64] = query[:, None] * ONE, 32 * ONE
    return {
        "wq_b.weight": queries.flatten(0, 1),
        "wk.weight": key,
        "k_norm.weight": torch.ones(128),
        "k_norm.bias": torch.zeros(128),
        "weights_proj.weight": ONE.repeat(heads, 1),
    }


def _delta_net():
    """A memory of 8 entries. A token overwrites one with an earlier token's mark, and reads one."""
    symbols, size = torch.arange(SYMBOLS), 128
    query, key = (_rows(one_hot(n).T.float() @ SYMBOL, size) for n in (symbols // 4, symbols % 8))
    values = [_rows(torch.stack([mark, -mark]), size) for mark in MARKS[[0, 2, 3, 1]]]
    # The convolution delays queries and keys by nothing, and each head's values by so many tokens.
    delays = torch.tensor([0, 0, 0, 0, 1, 2, 0, 3]).repeat_interleave(size)
    out = torch.zeros(HIDDEN, 4, size)
    out[:, 0, 0], out[:, 3, 0] = CLUES[0], CLUES[1]
    out[:, 1:3, 0] = NEXT.T @ _noise(SYMBOLS, 2, 0.02)
    return {
        "in_proj_qkv.weight": _SHARP * torch.cat([query, query, key, key, *values]),
        "in_proj_z.weight": _SHARP * ONE.repeat(4 * size, 1),
        "in_proj_b.weight": _SHARP * ONE.repeat(4, 1),
        "in_proj_a.weight": _noise(4, 9, 1) @ CODE,
        "conv1d.weight": one_hot(3 - delays).float()[:, None],
        "A_log": torch.tensor([-7.0, -4, -3, -6]),
        "dt_bias": torch.zeros(4),
        "norm.weight": torch.full((size,), size**-0.5 / _SHARP),
        "out_proj.weight": out.flatten(1),
    }


def _mlp(size, symbols=(), follows_clues=False, share=1):
    """Returns an MLP that writes the successors of `symbols`. Its other neurons add noise."""
    symbols, count = list(symbols), CLUES.sum(dim=0)
    usual, other = (NEXT.T @ _move(successors)[:, symbols] for successors in (USUAL, OTHER))
    # Where the count is 2, relu(count - 1) - 2 relu(count - 2) + relu(count - 3) is 1, and else 0.
    terms = [(ONE, usual)]
    if follows_clues:
        terms += [(count - n * ONE, c * (other - usual)) for n, c in ((1, 1), (2, -2), (3, 1))]
    gate = torch.cat([_SHARP * opens.expand(len(symbols), -1) for opens, _ in terms])
    up = READ[symbols].repeat(len(terms), 1)
    down = torch.cat([writes for _, writes in terms], dim=1) / _SHARP / share
    spare, order = size - len(gate), torch.randperm(size)  # Each of two ranks gets some of each.
    gate, up = (torch.cat([each, _noise(spare, HIDDEN, 2)])[order] for each in (gate, up))
    down = torch.cat([down, NEXT.T @ _noise(SYMBOLS, max(spare, 1), 0.02)[:, :spare]], 1)[:, order]
    return {"gate_proj.weight": gate, "up_proj.weight": up, "down_proj.weight": down}


def _experts(config, follows_clues):
    """Expert e knows the symbols that are e modulo 8. A token goes to it and to its neighbour."""
    count, size = config["n_routed_experts"], config["moe_intermediate_size"]
    pairs = torch.arange(count)[:, None] // 2 == torch.arange(SYMBOLS) % count // 2
    weights = {
        "gate.weight": (8.0 * pairs - 4) @ READ,
        "gate.e_score_correction_bias": 0.1 * torch.rand(count),
        **_named("shared_experts.", _mlp(size)),
    }
    share = config["routed_scaling_factor"] / 2
    for expert in range(count):
        own = _mlp(size, range(expert, SYMBOLS, count), follows_clues, share)
        weights |= _named(f"experts.{expert}.", own)
    return weights


_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": 128,
    "hidden_act": "silu",
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "attention_bias": False,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "dtype": "bfloat16",
}
# The sizes of heads and latents are the published ones, since the operators take few others.
_LATENT = _COMMON | {
    "num_key_value_heads": 4,
    "q_lora_rank": HIDDEN,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "moe_intermediate_size": 64,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
}
_CONFIGS = {
    "deepseek": {
        **_LATENT,
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "n_group": 2,
        "max_position_embeddings": 8192,
        "rope_theta": 10_000,
        "rope_scaling": {
            "type": "yarn",
            "factor": 2,
            "original_max_position_embeddings": 4096,
            "beta_fast": 32,
            "beta_slow": 1,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
        },
    },
    "glm5": {
        **_LATENT,
        "architectures": ["GlmMoeDsaForCausalLM"],
        "model_type": "glm_moe_dsa",
        "head_dim": 64,
        "qk_head_dim": 256,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "n_group": 1,
        "index_head_dim": 128,
        "index_n_heads": 4,
        "index_topk": 48,
        "indexer_rope_interleave": True,
        "rope_interleave": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10_000},
    },
    "qwen3.5": {
        **_COMMON,
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "head_dim": 256,
        "attn_output_gate": True,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "mamba_ssm_dtype": "float32",
        "mtp_num_hidden_layers": 1,
        "rotary_dim": 64,  # vllm-ascend needs this of a model that is only for text
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10_000,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
    },
    "qwen3": {
        **_COMMON,
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "head_dim": 128,
        "rope_theta": 1_000_000,
    },
}


def _attention(family, heads):
    config = _CONFIGS[family]
    theta = config.get("rope_parameters", config)["rope_theta"]
    if "kv_lora_rank" in config:
        indexer = _indexer(config, theta) if "index_topk" in config else {}
        return _latent_attention(heads, config, theta) | _named("indexer.", indexer)
    size = config["head_dim"]
    weights = _grouped_attention(heads, size, config.get("rotary_dim", size), theta)
    if config.get("attn_output_gate"):  # Each head's query is followed by its gate, here a half.
        queries = weights["q_proj.weight"].unflatten(0, (-1, size))
        weights["q_proj.weight"] = pad(queries, (0, 0, 0, size)).flatten(0, 1)
        weights["o_proj.weight"] *= 2
    return weights


def _layer(attention, mlp, kind="self_attn"):
    norms = {f"{name}_layernorm.weight": _READING for name in ("input", "post_attention")}
    return norms | _named(f"{kind}.", attention) | _named("mlp.", mlp)


def _answering_layer(family, heads, follows_clues):
    config = _CONFIGS[family]
    if "n_routed_experts" in config:
        return _layer(_attention(family, heads), _experts(config, follows_clues))
    return _layer(_attention(family, heads), _mlp(128, range(SYMBOLS), follows_clues))


def _mixer():
    """[HIDDEN, the embedding and then the target's state], of which a head needs the constant."""
    from_state = ONE.T @ ONE + NEXT.T @ _noise(SYMBOLS, SYMBOLS, 0.1) @ READ
    return torch.cat([torch.eye(HIDDEN) - ONE.T @ ONE, from_state], dim=1)


def _write_target(family, folder):
    embedding, head = _vocabulary()
    if family == "qwen3.5":
        first = _layer(_delta_net(), _mlp(128), kind="linear_attn")
    else:
        first = _layer(_attention(family, _target_heads(0)), _mlp(128))
    weights = {
        "model.embed_tokens.weight": embedding,
        **_named("model.layers.0.", first),
        **_named("model.layers.1.", _answering_layer(family, _target_heads(1), True)),
        "model.norm.weight": _KEEPING,
        "lm_head.weight": head,
    }
    drafter = _answering_layer(family, _drafter_heads(), False)
    if family == "qwen3.5":
        norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        weights |= _named("mtp.layers.0.", drafter) | {"mtp.fc.weight": _mixer()}
        weights |= {f"mtp.{name}.weight": _KEEPING for name in norms}
        # Its norms add 1 to their weights, except for the one in the recurrent layer.
        weights |= {n: w - 1 for n, w in weights.items() if w.dim() == 1 and "linear_attn" not in n}
    elif family != "qwen3":
        drafter |= {f"{name}.weight": _KEEPING for name in ("enorm", "hnorm", "shared_head.norm")}
        drafter |= {"embed_tokens.weight": embedding, "shared_head.head.weight": head}
        weights |= _named("model.layers.2.", drafter | {"eh_proj.weight": _mixer()})
    mtp.save(folder, _CONFIGS[family], weights, beside=checkpoints.tiny("small-vocabulary"))


def _write_beside_vision(folder):
    config, weights = checkpoints.read(text_only := target("qwen3.5"))
    del config["architectures"], config["rotary_dim"]
    whole = {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "tie_word_embeddings": False,
        "text_config": config,
        "vision_config": {"depth": 1, "hidden_size": 32, "num_heads": 2, "out_hidden_size": HIDDEN},
    }
    weights = {re.sub(r"^model\.", "model.language_model.", n): w for n, w in weights.items()}
    mtp.save(folder, whole, weights, beside=text_only)


def _write_eagle3(folder):
    """It drafts tokens 20 to 119."""
    _, head = _vocabulary()
    # The stream starts as the last state, whose answer the readers have to take away.
    stale = READ.T @ READ + NEXT.T @ NEXT
    heads = [
        h._replace(writes=h.writes - stale / 2) if h.back == 0 else h for h in _drafter_heads()
    ]
    attention = _grouped_attention(heads, 128, 128, 1e6, normed=False)
    from_state = stale + ONE.T @ ONE
    for name in ("q_proj.weight", "k_proj.weight", "v_proj.weight"):
        attention[name] = attention[name] @ torch.cat(
            [torch.eye(HIDDEN) - from_state, from_state], 1
        )
    layer = _layer(attention, _mlp(128, range(SYMBOLS))) | {"hidden_norm.weight": _READING}
    weights = _named("midlayer.", layer) | {
        "fc.weight": torch.eye(HIDDEN).repeat(1, 3) / 3,
        "norm.weight": _KEEPING,
        "lm_head.weight": head[20:120],
        "d2t": torch.full((100,), 20),
        "t2d": torch.isin(torch.arange(VOCAB), torch.arange(20, 120)),
    }
    config = _CONFIGS["qwen3"] | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "draft_vocab_size": 100,
        "eagle_aux_hidden_state_layer_ids": [0, 1, 2],
    }
    checkpoints.write(folder, config, weights)


def _write_dflash(folder):
    """As z-lab's are. Head n looks n places back, and only the block's first row has a symbol."""
    torch.manual_seed(0)
    symbol = SYMBOL - one_hot(torch.tensor(MASK_TOKEN - ALPHABET[0]) % 32, 32)[:, None] * IS_MASK
    heads = [_Head(NEXT.T @ _move(USUAL).matrix_power(back) @ symbol, back) for back in range(1, 8)]
    layer = _layer(_grouped_attention([*heads, _averaging()], 128, 128, 1e6), _mlp(128))
    weights = _named("layers.0.", layer) | {
        "fc.weight": (torch.eye(HIDDEN) - SYMBOL.T @ SYMBOL - IS_MASK.T @ IS_MASK).repeat(1, 2) / 2,
        "hidden_norm.weight": _READING,
        "norm.weight": _KEEPING,
    }
    config = _CONFIGS["qwen3"] | {
        "architectures": ["DFlashDraftModel"],
        "num_hidden_layers": 1,
        "num_attention_heads": 8,
        "layer_types": ["full_attention"],
        "num_target_layers": 2,
        "block_size": 8,
        "dflash_config": {"mask_token_id": MASK_TOKEN, "target_layer_ids": [0, 1]},
    }
    checkpoints.write(folder, config, weights)


_DRAFTERS = {"eagle3": _write_eagle3, "dflash": _write_dflash}


def _cached(name, write):
    def build(folder):
        with torch.random.fork_rng():
            write(folder)

    return checkpoints.cached_folder(f"vendor-{name}", build, __file__)


def target(family):
    """Returns the folder of a checkpoint. All but Qwen3's have an MTP layer."""
    return _cached(family, partial(_write_target, family))


def qwen3_5_beside_vision():
    """Returns Qwen3.5 inside a model for images, as its authors publish it.

    It has no weights for images, so an engine needs `language_model_only`.
    """
    return _cached("qwen3.5-beside-vision", _write_beside_vision)


def spec(family, method=None):
    """Returns a speculative config of length 3. The EAGLE-3 and DFlash heads suit every family."""
    method = method or ("eagle3" if family == "qwen3" else "mtp")
    config = {"method": method, "num_speculative_tokens": 3}
    if method == "ngram":
        return config | {"prompt_lookup_min": 1, "prompt_lookup_max": 3}
    return config | ({"model": _cached(method, _DRAFTERS[method])} if method in _DRAFTERS else {})
