"""DFlash2 as its authors describe it, in plain loops with no cache and no vLLM, and tiny heads.

It adds two things to DFlash. A convolution over the block's rows goes before and after each
attention and each MLP. And a selector chooses among each row's best tokens, by the token before.
"""

import json
from functools import cache
from pathlib import Path

import torch
from torch.nn.functional import linear, rms_norm, silu

from tests.support import blocks, chains, checkpoints, counting, references
from tests.support.methods import K

_CODEBOOKS = [f"candidate_selector.{side}_codebook" for side in ("predecessor", "successor")]


def _rotate(x, places, theta):
    """`x` is [rows, heads, head size]."""
    half = x.shape[-1] // 2
    turn = torch.polar(torch.ones(()), places[:, None] / theta ** (torch.arange(half) / half))
    turned = torch.complex(x[..., :half], x[..., half:]) * turn[:, None]
    return torch.cat([turned.real, turned.imag], dim=-1)


def _convolve(rows, base, delta):
    """out[i, c] = the sum over t of (base[t, c] + delta[i, t, group of c]) * rows[i - t, c]"""
    mixed, group_size = torch.zeros_like(rows), rows.shape[1] // delta.shape[2]
    for row in range(len(rows)):
        for tap in range(min(len(base), row + 1)):
            weight = base[tap] + delta[row, tap].repeat_interleave(group_size)
            mixed[row] += weight * rows[row - tap]
    return mixed


class Reference:
    """The drafts of the head in `folder`. Either of its two additions can be left out."""

    def __init__(self, folder, target, convolves=True, selects=True):
        config, weights = checkpoints.read(folder)
        self.w = {n.replace("codebook.weight", "codebook"): w.float() for n, w in weights.items()}
        self.sizes = config.get("transformer_layer_config", config)
        self.own = config.get("dflash_config", config)
        self.reads = config.get("aux_hidden_state_layer_ids") or [
            layer + 1 for layer in self.own["target_layer_ids"]
        ]
        self.target, self.convolves, self.selects = target, convolves, selects

    def _norm(self, x, name):
        return rms_norm(x, x.shape[-1:], self.w[f"{name}.weight"], self.sizes["rms_norm_eps"])

    def _times(self, x, name):
        return linear(x, self.w[f"{name}.weight"])

    def _attention(self, x, name, context, window):
        """Every published head's rows see their whole block, even in a sliding layer."""
        both, theta = torch.cat([context, x]), self.sizes["rope_parameters"]["rope_theta"]
        places = torch.arange(len(both))
        q, k, v = (
            self._times(rows, f"{name}.{part}_proj").unflatten(1, (-1, self.sizes["head_dim"]))
            for part, rows in zip("qkv", (x, both, both), strict=True)
        )
        q = _rotate(self._norm(q, f"{name}.q_norm"), places[len(context) :], theta)
        k = _rotate(self._norm(k, f"{name}.k_norm"), places, theta)
        k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for each in (k, v))
        mixed = []
        for place, query in enumerate(q, start=len(context)):
            seen = slice(max(0, place - window + 1) if window else 0, None)
            shares = ((k[seen] * query).sum(-1) / query.shape[-1] ** 0.5).softmax(dim=0)
            mixed.append((shares[..., None] * v[seen]).sum(0).flatten())
        return self._times(torch.stack(mixed), f"{name}.o_proj")

    def _mlp(self, x, name):
        gate, up = (self._times(x, f"{name}.{part}_proj") for part in ("gate", "up"))
        return self._times(silu(gate) * up, f"{name}.down_proj")

    def _convolved(self, x, name, sublayer, *args):
        """One projection of the sublayer's input gives the weights of both convolutions."""
        if not self.convolves:
            return sublayer(x, *args)
        base = self.w[f"{name}.base_kernel"]
        delta = self._times(x, f"{name}.kernel_projection").view(len(x), *base.shape[:2], -1)
        output = sublayer(_convolve(x, base[0], delta[:, 0]), *args)
        return _convolve(output, base[1], delta[:, 1])

    def _rows(self, text, length, count):
        """Returns the final states of the block's `count` mask tokens."""
        states = references._states(self.target, tuple(text))
        read = torch.cat([states[layer][0, : length - 1] for layer in self.reads], dim=-1)
        context = self._norm(self._times(read, "fc"), "hidden_norm")
        borrowed = references.model(self.target).model.embed_tokens.weight
        block = [text[length - 1]] + [self.own["mask_token_id"]] * count
        x = self.w.get("embed_tokens.weight", borrowed)[block]
        x = x * self.own.get("input_embedding_scale", 1)
        for index, kind in enumerate(self.sizes["layer_types"]):
            name = f"layers.{index}."
            window = kind == "sliding_attention" and self.sizes["sliding_window"]
            attend = (self._attention, name + "self_attn", context, window)
            normed = self._norm(x, name + "input_layernorm")
            x = x + self._convolved(normed, name + "attention_conv", *attend)
            normed = self._norm(x, name + "post_attention_layernorm")
            x = x + self._convolved(normed, name + "mlp_conv", self._mlp, name + "mlp")
        return self._norm(x, "norm")[1:]

    def drafts(self, text, length, count, listed=None):
        """For the first `length` tokens of `text`."""
        target, tokens = references.model(self.target), [text[length - 1]]
        before, after = (self.w[name] for name in _CODEBOOKS)
        for row in self._rows(text, length, count):
            logits = linear(row, self.w.get("lm_head.weight", target.lm_head.weight))
            logits = logits * self.own.get("output_multiplier", 1)
            if cap := self.own.get("final_logit_softcapping"):
                logits = cap * (logits / cap).tanh()
            scores = logits.tolist()
            ranked = sorted(listed or range(target.config.vocab_size), key=lambda t: -scores[t])
            candidates = ranked[: self.own["selector_top_k"]]
            gate = before[tokens[-1]] * self._times(row, "candidate_selector.hidden_projection")
            if self.selects:
                for token in candidates:
                    scores[token] += float(gate @ after[token])
            tokens.append(max(candidates, key=scores.__getitem__))
        return tokens[1:]


def agreement(spec, target, run, **left_out):
    """Returns how many of the run's drafts equal the reference's, and how many were compared."""
    reference, count = Reference(spec["model"], target, **left_out), spec["num_speculative_tokens"]
    listed = spec.get("draft_vocabulary")
    listed = listed and list(map(int, json.loads(Path(listed).read_text())["tokens"]))
    equal = []
    for output, reply, drafts in zip(run.outputs, run.tokens, run.drafts, strict=True):
        text = output.prompt_token_ids + reply
        for length, found in drafts.items():
            if len(output.prompt_token_ids) < length < len(text):
                equal.append(found == reference.drafts(text, length, count, listed)[: len(found)])
    return sum(equal), len(equal)


def assert_references(spec, target, run, at_least=10):
    prompts = [output.prompt_token_ids for output in run.outputs]
    assert run.tokens == references.greedy(target, prompts, len(run.tokens[0]))
    equal, compared = agreement(spec, target, run)
    assert equal == compared >= at_least, (equal, compared)


# The layouts have the keys of published configs, with the sizes shrunk to fit the tiny target.
# vllm-ascend has one rotary table for a target and its drafter, so their head sizes are equal.
_SIZES = {"model_type": "qwen3", "vocab_size": 512, "hidden_size": 128, "intermediate_size": 192}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "hidden_act": "silu"}
_SIZES |= {"num_hidden_layers": 2, "layer_types": ["sliding_attention"] * 2, "sliding_window": 12}
_SIZES |= {"max_position_embeddings": 262144, "rms_norm_eps": 1e-6, "attention_bias": False}
_SIZES |= {"rope_parameters": {"rope_theta": 10000000, "rope_type": "default"}}
_SIZES |= {"use_sliding_window": True, "tie_word_embeddings": False}
_LABEL = {"architectures": ["DFlash2DraftModel"]}
_OWN = {"block_size": 8, "mask_token_id": 500, "conv_kernel_size": 2, "conv_group_size": 16}
_OWN |= {"selector_rank": 32, "selector_top_k": 16}
_NESTED = _OWN | {"target_layer_ids": [0, 1]}
_Z_LAB = _SIZES | _LABEL | {"is_causal": False, "num_target_layers": 2, "dflash_config": _NESTED}
_NVIDIA = {"use_swa": True, "swa_window_size": 12, "causal": False, "projector_type": "dflash2"}
_NVIDIA |= {"output_multiplier": 0.17677669529663687, "final_logit_softcapping": 1.0}
_SPECULATORS = {"speculators_model_type": "dflash2", "transformer_layer_config": _SIZES}
_SPECULATORS |= {"aux_hidden_state_layer_ids": [1, 2], "draft_vocab_size": 512}
_SPECULATORS |= {"sample_from_anchor": False, "sliding_window_non_causal": True}
_SPECULATORS["speculators_config"] = {
    "algorithm": "dflash2",
    "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 7}],
    "verifier": {"name_or_path": "some/target", "architectures": ["LlamaForCausalLM"]},
}
_OTHER_SIZES = {"conv_kernel_size": 3, "selector_top_k": 5, "input_embedding_scale": 3.0}
LAYOUTS = {
    "z-lab": _Z_LAB,  # z-lab/Qwen3.8-27B-DFlash2
    "nvidia": _Z_LAB | {"dflash_config": _NESTED | _NVIDIA},  # NVIDIA's head for Muse Spark
    "speculators": _LABEL | _OWN | _SPECULATORS,  # what that library saves
    # A head of other sizes, saved by the authors' class, whose codebooks are embeddings.
    "retrained": _Z_LAB
    | {"layer_types": ["full_attention"] * 2, "dflash_config": _NESTED | _OTHER_SIZES},
}


def _write_tiny(folder, layout):
    torch.manual_seed(0)
    config = LAYOUTS[layout]
    own, w = config.get("dflash_config", config), blocks.random_weights(_SIZES, 2, 1.0)
    taps, rank = own["conv_kernel_size"], own["selector_rank"]
    for layer in range(2):
        for name in (f"layers.{layer}.attention_conv.", f"layers.{layer}.mlp_conv."):
            w[name + "base_kernel"] = 0.4 * torch.randn(2, taps, 128)
            w[name + "base_kernel"][:, 0] += 1
            w[name + "kernel_projection.weight"] = 0.03 * torch.randn(2 * taps * 8, 128)
    w["candidate_selector.hidden_projection.weight"] = 0.1 * torch.randn(rank, 128)
    for name in _CODEBOOKS:
        w[name + ".weight" * (layout == "retrained")] = 0.2 * torch.randn(512, rank)
    if layout == "speculators":
        w |= {f"{name}.weight": 0.1 * torch.randn(512, 128) for name in ("embed_tokens", "lm_head")}
    checkpoints.write(folder, config, w)


@cache
def tiny(layout="z-lab"):
    """An untrained head for the tiny target."""
    name = f"tiny-dflash2-{layout}"
    return checkpoints.cached_folder(name, lambda to: _write_tiny(to, layout), __file__)


def spec(layout="z-lab", **own):
    settings = {"method": "dflash", "model": tiny(layout), "num_speculative_tokens": K}
    return settings | {"adaptive_length": False} | own


def _write_wired(folder, logits, edges, top_k):
    """A head whose every row has the `logits[anchor]`, and whose selector adds `edges[before]`.

    The mask's embedding is zero, so only the MLP's convolution tells a row of the anchor.
    """
    eye, mask, rows = torch.eye(128), 126, 4
    sizes = _SIZES | {"vocab_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
    sizes |= {"layer_types": ["full_attention"]}
    w = {n: (w if w.dim() == 1 else 0 * w) for n, w in blocks.random_weights(sizes, 1, 0).items()}
    w |= {f"layers.0.mlp.{name}_proj.weight": eye for name in ("gate", "up", "down")}
    w |= {"embed_tokens.weight": eye * (1 - eye[mask]), "lm_head.weight": logits.T}
    w["norm.weight"] = torch.ones(128) / 128**0.5
    base = torch.ones(2, rows, 128)
    base[1, 1:] = 0
    for name in ("layers.0.attention_conv.", "layers.0.mlp_conv."):
        w |= {name + "base_kernel": base, name + "kernel_projection.weight": torch.zeros(64, 128)}
    w["candidate_selector.hidden_projection.weight"] = torch.ones(128, 128)
    w |= dict(zip(_CODEBOOKS, (eye, edges.T), strict=True))
    own = {"block_size": rows, "conv_kernel_size": rows, "conv_group_size": 16}
    own |= {"selector_rank": 128, "selector_top_k": top_k}
    own |= {"mask_token_id": mask, "target_layer_ids": [0]}
    checkpoints.write(folder, sizes | _LABEL | {"dflash_config": own}, w)


def counting_spec(**own):
    """A head that is always right about the counting target, but only with both of its additions.

    A row's candidates are the next three tokens and a wrong one, which has the best logit.
    """

    def write(folder):
        ahead = [torch.eye(128).roll(counting.DEPTH * step, dims=1) for step in (1, 2, 3)]
        logits = sum(ahead) + 2 * torch.eye(128).roll(2, dims=1)
        _write_wired(folder, logits, 30 * ahead[0], top_k=4)

    head = checkpoints.cached_folder("counting-dflash2", write, __file__)
    return {"method": "dflash", "model": head, "num_speculative_tokens": 3} | own


def chain_spec():
    """A head that draws from two of the chain's three tokens, and prefers what the target avoids.

    Which two depends on the anchor, so a request's candidates change from step to step.
    """

    def write(folder):
        logits, edges = torch.full((128, 128), -30.0), torch.zeros(128, 128)
        logits[:3, :3], edges[:3, :3] = -5 * torch.eye(3).roll(1, dims=1), chains.DRAFTER.log()
        _write_wired(folder, logits, edges, top_k=2)

    head = checkpoints.cached_folder("chain-dflash2", write, __file__)
    settings = {"method": "dflash", "model": head, "draft_sample_method": "probabilistic"}
    return settings | {"num_speculative_tokens": 2, "adaptive_length": False}
