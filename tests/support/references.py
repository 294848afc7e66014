"""What transformers decodes, and what each method should draft. Nothing here uses vLLM."""

import hashlib
import json
from functools import cache, lru_cache, partial
from pathlib import Path

import torch
import transformers
from huggingface_hub.constants import HF_HUB_CACHE
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import blocks, checkpoints, heads, mtp, recurrent
from tests.support.checkpoints import smol


@cache
def tokenizer():
    return AutoTokenizer.from_pretrained(smol("135M"), padding_side="left")


@lru_cache(2)
def model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def _greedy(folder, prompts, count):
    batch = tokenizer().pad({"input_ids": list(map(list, prompts))}, return_tensors="pt")
    options = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    return model(folder).generate(**batch, max_new_tokens=count, **options)[:, -count:].tolist()


@cache
def _remembered_greedy(folder, prompts, count):
    """A published model's replies take long and do not change, so they are kept between runs."""
    if not Path(folder).is_relative_to(HF_HUB_CACHE):
        return _greedy(folder, prompts, count)

    def write(to):
        Path(to, "replies.json").write_text(json.dumps(_greedy(folder, prompts, count)))
        model.cache_clear()  # It may take gigabytes, which the next test's engines need.

    case = repr((folder, prompts, count, torch.__version__, transformers.__version__))
    name = f"replies-{hashlib.sha256(case.encode()).hexdigest()[:16]}"
    kept = checkpoints.cached_folder(name, write, __file__)
    return json.loads(Path(kept, "replies.json").read_text())


def greedy(folder, prompts, count):
    """Runs on past the end-of-text token."""
    ids = (tuple(tokenizer().encode(p) if isinstance(p, str) else p) for p in prompts)
    return _remembered_greedy(folder, tuple(ids), count)


def log_probabilities(folder, tokens):
    return model(folder)(torch.tensor([tokens])).logits[0].log_softmax(dim=-1)


@lru_cache(16)
def _states(target, tokens):
    """Before each layer and after the last, and then after the final norm."""
    body, unnormed = model(target).model, []
    with body.norm.register_forward_pre_hook(lambda norm, inputs: unnormed.extend(inputs)):
        *states, normed = body(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    return [*states, *unnormed, normed]


def _lookup(known, count, shortest, longest, laps):
    for size in range(min(longest, len(known) - 1), shortest - 1, -1):
        for end in range(len(known) - 1, size - 1, -1):
            if known[end - size : end] == known[-size:]:
                return (known[end:] * laps)[:count]
    return []


_checkpoint = lru_cache(2)(checkpoints.read)


def _best(logits, listed, tokens=None):
    """`tokens` has each logit's token, where that is not its place."""
    tokens = torch.arange(len(logits)) if tokens is None else tokens
    if listed is not None:
        logits = logits.where(torch.isin(tokens, torch.tensor(listed)), -torch.inf)
    return int(tokens[logits.argmax()])


def _by_model(folder, known, count, listed):
    for _ in range(count):
        known = [*known, _best(log_probabilities(folder, known)[-1], listed)]
    return known[-count:]


def _head_shape(config):
    """None for a head with no attention."""
    sizes = config.get("transformer_layer_config", config)
    if "num_attention_heads" not in sizes:
        return None
    head = sizes.get("head_dim") or sizes["hidden_size"] // sizes["num_attention_heads"]
    theta = sizes.get("rope_parameters", sizes).get("rope_theta", 10_000)
    norms = {key: config.get(key, False) for key in ("norm_before_residual", "norm_output")}
    return heads.Shape(head, sizes["rms_norm_eps"], theta, **norms)


def _by_head(method, folder, target, text, length, count, listed):
    config, w = _checkpoint(folder)
    embedding = w.get("embed_tokens.weight", model(target).model.embed_tokens.weight).float()
    shape = _head_shape(config)
    # The target has seen every known token but the last.
    states = [state[:, : length - 1] for state in _states(target, tuple(text))]
    tokens, state = text[1:length], states[-1]
    if method == "eagle3":
        w = {name.replace("layers.0.", "midlayer."): weight for name, weight in w.items()}
        layers = config.get("eagle_aux_hidden_state_layer_ids", heads.AUX_LAYERS)
        if nested := config.get("eagle_config", {}).get("eagle_aux_hidden_state_layer_ids"):
            layers = [layer + 1 for layer in nested]
        state = heads.eagle3_input(w, torch.cat([states[layer] for layer in layers], -1), shape)
    for stage in range(count):
        if method == "mlp_speculator":
            usual = {"tie_weights": False, "scale_input": False}
            state, logits = heads.mlp_stage(w, usual | config, stage, state[:, -1:], tokens[-1:])
            tokens.append(_best(logits.flatten(), listed))
            continue
        if method == "eagle":
            following = heads.eagle(w, state, embedding[None, tokens], shape)
            tokens.append(_best(model(target).lm_head(following[0, -1]), listed))
        else:
            following, logits = heads.eagle3(w, state, embedding[None, tokens], shape)
            tokens.append(_best(logits[0, -1], listed, w["d2t"] + torch.arange(len(w["d2t"]))))
        state = torch.cat([state, following[:, -1:]], dim=1)
    return tokens[-count:]


def drafts(spec, text, length, target=None, as_vllm=False):
    """For the first `length` tokens of `text`, which SmolLM2-135M or `target` wrote greedily."""
    method, count = spec["method"], spec["num_speculative_tokens"]
    listed = spec.get("draft_vocabulary")
    listed = listed and list(map(int, json.loads(Path(listed).read_text())["tokens"]))
    laps = 1 if as_vllm else count  # its lookups stop at the end of the text, and ours go round
    if method == "ngram":
        sizes = spec["prompt_lookup_min"], spec["prompt_lookup_max"]
        return _lookup(text[:length], count, *sizes, laps)
    if method == "suffix":
        return _lookup(text[:length], count, 1, 24, laps)
    if method == "draft_model" and listed:
        return _by_model(spec["model"], text[:length], count, listed)
    if method == "draft_model":  # it drafts for itself
        return text[length : length + count]
    if method == "mtp" and hasattr(model(target).config, "linear_num_key_heads"):
        states = _states(target, tuple(text))[-1][:, : length - 1]
        return recurrent.mtp_drafts(model(target), target, states, text[:length], count)
    if method == "mtp":
        unnormed, normed = (each[:, : length - 1] for each in _states(target, tuple(text))[-2:])
        layer = mtp.reference(model(target), spec.get("model", target))
        return layer.drafts(unnormed, normed, text[:length], count, partial(_best, listed=listed))
    if method in ("dflash", "dspark"):
        target = target or smol("135M")
        states = [state[:, : length - 1] for state in _states(target, tuple(text))]
        head, best = _checkpoint(spec["model"]), partial(_best, listed=listed)
        return blocks.drafts(*head, model(target), states, text[:length], count, best)
    return _by_head(method, spec["model"], target or smol("135M"), text, length, count, listed)


def last_hidden_states(folder, tokens):
    return model(folder).model(torch.tensor([tokens])).last_hidden_state
