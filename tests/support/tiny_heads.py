"""Untrained drafters for the tiny target, for tests that count work and do not need acceptance."""

import torch

from tests.support import blocks, checkpoints, mtp
from tests.support.methods import K

SIZE = 128
_BLOCKS = {"dflash": "z-lab dflash", "dspark": "DeepSpec dspark"}


def _weights(method, vocab, layer):
    def matrix(*shape):
        return 0.1 * torch.randn(shape)

    if method == "mlp_speculator":  # untied, as most of IBM's are
        shapes = {"emb": (vocab, 64), "head": (vocab, 64), "proj": (64, 64), "ln": (64,)}
        w = {f"{n}.{i}.weight": matrix(*shape) for n, shape in shapes.items() for i in range(K)}
        w |= {f"ln.{i}.bias": matrix(64) for i in range(K)} | {"proj.0.weight": matrix(64, SIZE)}
        return {f"speculator.{name}": weight for name, weight in w.items()}
    if method == "eagle":
        del layer["input_layernorm.weight"]
        # EAGLE has no last norm, so a larger matrix would make it surer than the other heads.
        fc = {"fc.weight": 0.4 * matrix(SIZE, 2 * SIZE)}
        return {f"layers.0.{n}": w for n, w in layer.items()} | fc
    for name in "qkv":
        layer[f"self_attn.{name}_proj.weight"] = layer[f"self_attn.{name}_proj.weight"].repeat(1, 2)
    w = {f"midlayer.{n}": w for n, w in (layer | {"hidden_norm.weight": torch.ones(SIZE)}).items()}
    w |= {"fc.weight": matrix(SIZE, 3 * SIZE), "norm.weight": torch.ones(SIZE)}
    return w | {"lm_head.weight": matrix(100, SIZE), "d2t": torch.arange(100)}


def head(method):
    if method in _BLOCKS:
        return blocks.tiny(_BLOCKS[method])

    def build(folder):
        torch.manual_seed(0)
        config, target = checkpoints.read(checkpoints.tiny("small-vocabulary"))
        first = "model.layers.0."
        layer = {n.removeprefix(first): w for n, w in target.items() if n.startswith(first)}
        vocab = config["vocab_size"]
        config |= {"num_hidden_layers": 1}
        if method == "eagle3":
            config |= {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": 100}
            config |= {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]}
        if method == "mlp_speculator":
            config = {"model_type": method, "vocab_size": vocab, "emb_dim": SIZE, "inner_dim": 64}
            config |= {"n_predict": K, "tie_weights": False, "scale_input": False}
        checkpoints.write(folder, config, _weights(method, vocab, layer))

    return checkpoints.cached_folder(f"tiny-{method}", build, __file__)


def target(method):
    return mtp.tiny_mimo() if method == "mtp" else checkpoints.tiny("small-vocabulary")


def spec(method):
    settings = {"method": method, "num_speculative_tokens": K, "adaptive_length": False}
    if method == "ngram":
        return settings | {"prompt_lookup_min": 1, "prompt_lookup_max": 4}
    if method == "draft_model":
        return settings | {"model": checkpoints.tiny("small-vocabulary")}
    return settings if method in ("suffix", "mtp") else settings | {"model": head(method)}
