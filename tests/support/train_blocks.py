"""Trains a small DFlash and a small DSpark for SmolLM2-135M, when a slow test first asks for one.

python -m tests.support.train_blocks
"""

from functools import cache
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy, linear

from tests.support import blocks, checkpoints, heads
from tests.support.train_heads import DRAFT_VOCAB, HIDDEN, INNER, LENGTH, _fit, _training_set

METHODS = ("dflash", "dspark")
DRAFTS, MASK, RANK, ANCHORS, EPOCHS = 4, 3, 128, 32, 7
READS, THETA = [*heads.AUX_LAYERS, 30], 1e3
SIZES = {"model_type": "qwen3", "vocab_size": 49152, "hidden_size": HIDDEN, "head_dim": 64}
SIZES |= {"intermediate_size": INNER, "num_attention_heads": 9, "num_key_value_heads": 9}
SIZES |= {"num_hidden_layers": 1, "layer_types": ["full_attention"], "hidden_act": "silu"}
SIZES |= {"max_position_embeddings": 8192, "rms_norm_eps": 1e-5, "attention_bias": True}
SIZES |= {"rope_parameters": {"rope_type": "default", "rope_theta": THETA}}


def _looking_back(distances):
    """Biases that start each attention head off on the row so far back. So little data would not
    teach a mask to find its anchor."""
    speeds, used = THETA ** (-torch.arange(32) / 32), 4.0 * (torch.arange(32) < 8)
    angles = -torch.tensor(distances)[:, None] * speeds
    w = {f"{name}_proj.bias": torch.zeros(HIDDEN) for name in "vo"}
    w["q_proj.bias"] = torch.cat([used * angles.cos(), used * angles.sin()], dim=1).flatten()
    w["k_proj.bias"] = torch.cat([used, 0 * used]).repeat(len(distances))
    w["q_norm.weight"] = torch.full((64,), 3.0)
    return {f"layers.0.self_attn.{name}": weight for name, weight in w.items()}


def _train(method, tokens, aux, embedding, vocab, teacher):
    torch.manual_seed(0)
    own = {"markov_rank": RANK, "markov_head_type": "vanilla"} if method == "dspark" else {}
    config = blocks.as_speculators(method, SIZES, READS, MASK, DRAFT_VOCAB, DRAFTS, **own)
    head, w = blocks.Head.of(config), blocks.random_weights(SIZES, len(READS), 0.3)
    w |= _looking_back([1] * 6 + [2, 2, 3] if own else [1] * 4 + [2] * 4 + [3])
    w["lm_head.weight"] = embedding[vocab] - embedding[vocab].mean(dim=0)
    w["norm.weight"] *= 0.3  # or the first logits are far too sure
    frozen = {}
    if own:
        centred = embedding - embedding[vocab].mean(dim=0)
        frozen["markov_head.markov_w1.weight"] = (
            centred @ torch.pca_lowrank(centred[vocab], RANK)[2]
        )
        w["markov_head.markov_w2.weight"] = torch.zeros(DRAFT_VOCAB, RANK)
    # The states are trained at unit scale, which is then folded into the first matrix.
    scale = 1 / aux[:, 1:].flatten(0, 1).std(dim=0)
    worth = 0.5 ** torch.arange(DRAFTS)  # a draft counts only if those before it were right

    def loss(batch):
        anchors = 1 + torch.randperm(LENGTH - DRAFTS)[:ANCHORS]
        places = anchors[:, None] + torch.arange(DRAFTS)  # of the token before each draft
        block = torch.full((len(batch), ANCHORS, config["block_size"]), MASK)
        block[..., 0] = tokens[batch][:, anchors]
        rows = blocks.backbone(w, head, aux[batch] * scale, anchors, embedding[block])
        logits = linear(rows[:, :, -DRAFTS:], w["lm_head.weight"])
        logits = logits + blocks.markov_bias(w | frozen, tokens[batch][:, places])
        wanted = teacher[batch][:, places]
        misses = cross_entropy(logits.flatten(0, 2), wanted.flatten(0, 2), reduction="none")
        return (misses.view(-1, DRAFTS) * worth).mean()

    _fit(w, loss, len(tokens), EPOCHS, rate=1.5e-3)
    w |= frozen | {"fc.weight": w["fc.weight"] * scale, "d2t": vocab - torch.arange(DRAFT_VOCAB)}
    return config, w


def _build(folder):
    tokens, features, last, aux, embedding = _training_set()
    aux = torch.cat([aux, last], dim=-1)
    vocab = torch.bincount(tokens.flatten(), minlength=len(embedding)).topk(DRAFT_VOCAB).indices
    vocab = vocab.sort().values
    teacher = linear(features, embedding[vocab]).mul(2).softmax(dim=-1)
    for method in METHODS:
        (folder / method).mkdir()
        checkpoints.write(folder / method, *_train(method, tokens, aux, embedding, vocab, teacher))


@cache
def trained(method):
    return str(Path(checkpoints.cached_folder("block-heads", _build, __file__), method))


if __name__ == "__main__":
    print(Path(trained("dflash")).parent)
