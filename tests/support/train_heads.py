"""Trains small heads and an MTP layer for SmolLM2-135M on its own replies. Seeded, cached.

python -m tests.support.train_heads
"""

import itertools
import json
from functools import cache
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy, linear, pad, rms_norm, smooth_l1_loss
from transformers import AutoModel

from tests.support import checkpoints, heads, mtp
from tests.support.engines import Engine
from tests.support.prompts import chat

HIDDEN, INNER, LENGTH, DRAFT_VOCAB = 576, 512, 80, 2048
TOPICS = """sleep, volcanoes, chess, the internet, coffee, jazz, vaccines, gravity, taxes, bees,
the Roman Empire, running, databases, photography, rain, democracy, bread, electric cars, poetry,
the moon, friendship, inflation, dogs, recycling, algebra, travel, stress, the ocean, Python,
gardening, museums, teamwork""".replace("\n", " ").split(", ")
FORMS = (
    "Explain {} simply.",
    "What should I know about {}?",
    "Give me some tips on {}.",
    "Why do people care about {}?",
    "How has {} changed over time?",
    "Write a short note to a friend about {}.",
    "What are the pros and cons of {}?",
    "I keep having trouble with {}. Can you help?",
    "What is a common mistake about {}?",
    "How does one get started with {}?",
)
CYCLES = ("red green blue yellow", "one two three four five six", "north south east west")


@torch.no_grad()
def _training_set():
    prompts = [chat(form.format(topic)) for topic, form in itertools.product(TOPICS, FORMS)]
    # The scenarios loop over a few words, and need every method to draft such loops well.
    prompts += [f"{words} " * repeats + words for words in CYCLES for repeats in range(3, 7)]
    options = {"dtype": "bfloat16", "max_num_seqs": 128, "num_gpu_blocks_override": 140}
    with Engine(checkpoints.smol("135M"), enforce_eager=True, **options) as engine:
        run = engine.generate(prompts, max_tokens=LENGTH - 10, ignore_eos=True)
    texts = [
        out.prompt_token_ids + reply for out, reply in zip(run.outputs, run.tokens, strict=True)
    ]
    tokens = torch.tensor([text[:LENGTH] for text in texts])
    model = AutoModel.from_pretrained(checkpoints.smol("135M"), dtype=torch.float32)
    features, unnormed, aux = [], [], []
    model.norm.register_forward_pre_hook(lambda norm, inputs: unnormed.extend(inputs))
    for part in tokens.split(8):
        states = model(part, output_hidden_states=True, use_cache=False).hidden_states
        features.append(states[-1])
        aux.append(torch.cat([states[layer] for layer in heads.AUX_LAYERS], dim=-1))
    states = map(torch.cat, (features, unnormed, aux))
    return tokens, *states, model.embed_tokens.weight.detach()


def _matrix(outputs, inputs, gain=1.0):
    return torch.randn(outputs, inputs) * gain * inputs**-0.5


def _layer(prefix, inputs):
    shapes = {
        "self_attn.q_proj": (HIDDEN, inputs),
        "self_attn.k_proj": (192, inputs),
        "self_attn.v_proj": (192, inputs),
        "self_attn.o_proj": (HIDDEN, HIDDEN),
        "mlp.gate_proj": (INNER, HIDDEN),
        "mlp.up_proj": (INNER, HIDDEN),
        "mlp.down_proj": (HIDDEN, INNER),
    }
    weights = {f"{prefix}{name}.weight": _matrix(*shape, 0.3) for name, shape in shapes.items()}
    return weights | {f"{prefix}post_attention_layernorm.weight": torch.ones(HIDDEN)}


def _fit(weights, loss_of, examples, epochs, rate):
    parameters = [weight.requires_grad_() for weight in weights.values()]
    batches = [batch for _ in range(epochs) for batch in torch.randperm(examples).split(4)]
    optimizer = torch.optim.AdamW(parameters, rate, betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, rate, total_steps=len(batches), pct_start=0.1, cycle_momentum=False
    )
    for batch in batches:
        optimizer.zero_grad()
        loss_of(batch).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        schedule.step()


def _build(folder):
    torch.manual_seed(0)
    tokens, features, unnormed, aux, embedding = _training_set()
    vocab = torch.bincount(tokens.flatten(), minlength=len(embedding)).topk(DRAFT_VOCAB).indices
    vocab = vocab.sort().values
    # The target's whole distribution teaches more than its one token.
    teacher = linear(features, embedding[vocab]).mul(2).softmax(dim=-1)

    def miss(logits, wanted):
        return cross_entropy(logits.flatten(0, 1), wanted.flatten(0, 1))

    config = json.loads(Path(checkpoints.smol("135M"), "config.json").read_text())
    config |= {"num_hidden_layers": 1, "intermediate_size": INNER, "tie_word_embeddings": False}
    folders = {name: folder / name for name in ("eagle", "eagle3", "mlp_speculator", "mtp")}
    for path in folders.values():
        path.mkdir()

    # Inputs are trained at unit scale, and the scale is then folded into the first matrix.
    scale = torch.cat([1 / embedding.std().expand(HIDDEN), 1 / features.flatten(0, 1).std(dim=0)])
    w = _layer("layers.0.", HIDDEN) | {"fc.weight": _matrix(HIDDEN, 2 * HIDDEN, 0.3)}

    def eagle_loss(batch):
        scaled = w | {"fc.weight": w["fc.weight"] * scale}
        guess = heads.eagle(scaled, features[batch, :-1], embedding[tokens[batch, 1:]])
        logits = linear(guess, embedding[vocab])
        return smooth_l1_loss(guess, features[batch, 1:]) * 4 + miss(logits, teacher[batch, 1:])

    _fit(w, eagle_loss, len(tokens), epochs=4, rate=1e-3)
    checkpoints.write(folders["eagle"], config, w | {"fc.weight": w["fc.weight"] * scale})

    scale = 1 / aux[:, 1:].flatten(0, 1).std(dim=0)
    norms = ("midlayer.input_layernorm.weight", "midlayer.hidden_norm.weight", "norm.weight")
    w = _layer("midlayer.", 2 * HIDDEN) | {name: torch.ones(HIDDEN) for name in norms}
    w["fc.weight"] = _matrix(HIDDEN, 3 * HIDDEN, 0.3)
    w["lm_head.weight"] = embedding[vocab] - embedding[vocab].mean(dim=0)

    def eagle3_loss(batch):
        states = linear(aux[batch], w["fc.weight"] * scale)
        guess, logits = heads.eagle3(w, states[:, :-1], embedding[tokens[batch, 1:]])
        return smooth_l1_loss(guess, states[:, 1:].detach()) + miss(logits, teacher[batch, 1:])

    _fit(w, eagle3_loss, len(tokens), epochs=4, rate=1e-3)
    w |= {"fc.weight": w["fc.weight"] * scale, "d2t": vocab - torch.arange(DRAFT_VOCAB)}
    w["t2d"] = torch.isin(torch.arange(len(embedding)), vocab)
    own = {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": DRAFT_VOCAB}
    checkpoints.write(folders["eagle3"], config | own, w)

    config = {"model_type": "mlp_speculator", "vocab_size": len(embedding), "emb_dim": HIDDEN}
    config |= {"inner_dim": 0, "n_predict": 4, "tie_weights": True, "scale_input": True}
    centred = embedding - embedding[vocab].mean(dim=0)
    frozen = {"speculator.emb.0.weight": centred}
    w = {f"speculator.proj.{stage}.weight": _matrix(HIDDEN, HIDDEN, 0.5) for stage in (0, 1)}
    w |= {"speculator.ln.0.weight": torch.ones(HIDDEN), "speculator.ln.0.bias": torch.zeros(HIDDEN)}
    w["speculator.head.0.weight"] = torch.zeros(DRAFT_VOCAB, HIDDEN)

    def mlp_loss(batch):
        state, loss = features[batch], 0
        for stage in range(2):
            given = tokens[batch, stage + 1 :]
            state, logits = heads.mlp_stage(w | frozen, config, stage, state[:, :-1], given)
            loss = loss + miss(logits, teacher[batch, stage + 1 :])
        return loss

    _fit(w, mlp_loss, len(tokens), epochs=5, rate=4e-3)
    # Centred, so that the best trained token beats the untrained ones, whose logits are 0.
    head = w["speculator.head.0.weight"] - w["speculator.head.0.weight"].mean(dim=0)
    head = torch.zeros_like(embedding).index_copy(0, vocab, head)
    checkpoints.write(
        folders["mlp_speculator"], config, w | frozen | {"speculator.head.0.weight": head}
    )
    _build_mtp(folders["mtp"], tokens, features, unnormed, embedding, vocab, teacher)


def _build_mtp(folder, tokens, features, unnormed, embedding, vocab, teacher):
    """The whole target, labelled as MiMo, with its layer inside."""
    torch.manual_seed(0)
    config, target = checkpoints.read(checkpoints.smol("135M"))
    w = _layer("", HIDDEN) | {"input_proj.weight": _matrix(HIDDEN, 2 * HIDDEN, 0.3)}
    w |= {f"{name}_layernorm.weight": torch.ones(HIDDEN) for name in ("input", "token")}
    w["final_layernorm.weight"] = target["model.norm.weight"].float()
    whitening = {"hidden_layernorm.weight": 1 / rms_norm(unnormed, (HIDDEN,)).flatten(0, 1).std(0)}
    head = embedding[vocab]

    def loss(batch):
        # The first pass reads the target's state before its norm, and a later one its own after.
        is_later = torch.rand(len(batch), LENGTH, 1) < 0.3
        states = features[batch].where(is_later, unnormed[batch])
        guess = heads.mtp(w | whitening, states[:, :-1], embedding[tokens[batch, 1:]])
        miss = cross_entropy(linear(guess, head).flatten(0, 1), teacher[batch, 1:].flatten(0, 1))
        return smooth_l1_loss(guess, features[batch, 1:]) * 4 + miss

    _fit(w, loss, len(tokens), epochs=4, rate=1e-3)
    missing = config["intermediate_size"] - INNER  # the layer must be as wide as the target's
    for name, padding in (("gate", (0, 0)), ("up", (0, 0)), ("down", ())):
        w[f"mlp.{name}_proj.weight"] = pad(w[f"mlp.{name}_proj.weight"], (*padding, 0, missing))
    layer = {mtp.MIMO_PREFIX + name: weight.bfloat16() for name, weight in (w | whitening).items()}
    mtp.save(folder, *mtp.as_mimo(config, target | layer), beside=checkpoints.smol("135M"))


@cache
def trained(method):
    return str(Path(checkpoints.cached_folder("heads", _build, __file__), method))


if __name__ == "__main__":
    print(Path(trained("eagle")).parent)
