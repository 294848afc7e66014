"""Tiny checkpoints of Qwen3.5 and Qwen3-Next as they are published, and their MTP layer's drafts by
transformers. Nothing here uses vLLM."""

import copy
import json
from functools import lru_cache
from pathlib import Path

import torch
import transformers
from torch.nn.functional import cross_entropy, linear, rms_norm

from tests.support import checkpoints, mtp

_TEXT = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 256}
_TEXT |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "vocab_size": 512}
_TEXT |= {"linear_key_head_dim": 32, "linear_value_head_dim": 64, "initializer_range": 0.1}
_TEXT |= {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2}
_TEXT |= {"max_position_embeddings": 2048}
_ROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
_QWEN3_5 = {"mtp_num_hidden_layers": 1, "mamba_ssm_dtype": "float32", "attn_output_gate": True}
_QWEN3_5["rope_parameters"] = _ROPE | {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
_EXPERTS |= {"shared_expert_intermediate_size": 128}
_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
_VISION |= {"out_hidden_size": 128, "num_position_embeddings": 16, "patch_size": 2}
DENSE, MOE = "Qwen3_5ForConditionalGeneration", "Qwen3_5MoeForConditionalGeneration"
NEXT = "Qwen3NextForCausalLM"
_SIZES = {
    DENSE: _TEXT | _QWEN3_5 | {"intermediate_size": 256},
    MOE: _TEXT | _QWEN3_5 | _EXPERTS,
    NEXT: _TEXT | _EXPERTS | {"intermediate_size": 256, "rope_parameters": _ROPE},
}
_SIZES["Qwen3_5ForCausalLM"], _SIZES["Qwen3_5MoeForCausalLM"] = _SIZES[DENSE], _SIZES[MOE]
ARCHITECTURES = list(_SIZES)
_OWN = ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")


def _untrained(architecture):
    kind, sizes = getattr(transformers, architecture), copy.deepcopy(_SIZES[architecture])
    if architecture in (DENSE, MOE):
        sizes = {"text_config": sizes, "vision_config": _VISION}
    model = kind(kind.config_class(**sizes)).requires_grad_(False)
    for name, weight in model.state_dict().items():
        if name.endswith("A_log"):  # from heads that remember a whole reply, to one that forgets
            weight.copy_(torch.linspace(-6, 1, len(weight)))
        elif name.endswith("conv1d.weight"):
            weight.normal_(std=0.5)
        elif weight.dim() == 1:
            weight += 0.2 * torch.randn_like(weight)
    model.lm_head.weight[20:26] *= 3  # so that some drafts are accepted
    return model


def tiny(architecture):
    """With an untrained MTP layer, shaped like the last decoder layer."""

    def build(folder):
        torch.manual_seed(ARCHITECTURES.index(architecture) % 3)
        _untrained(architecture).save_pretrained(folder)
        config, weights = checkpoints.read(folder)
        shapes = {n.partition(".layers.3.")[2]: w.shape for n, w in weights.items()}
        shapes = {f"mtp.layers.0.{name}": shape for name, shape in shapes.items() if name}
        shapes |= {f"mtp.{name}.weight": (128, 256) if name == "fc" else (128,) for name in _OWN}
        weights |= {name: 0.1 * torch.randn(shape) for name, shape in shapes.items()}
        mtp.save(folder, config, weights, beside=checkpoints.tiny("small-vocabulary"))

    return checkpoints.cached_folder(f"tiny-{architecture}", build, __file__)


def with_config(source, folder, **changes):
    """Of its text model."""
    config = json.loads(Path(source, "config.json").read_text())
    config.get("text_config", config).update(changes)
    mtp.save(folder, config, checkpoints.read(source)[1], beside=source)
    return str(folder)


@lru_cache(2)
def _layer(target, folder):
    own = {n[4:]: w for n, w in checkpoints.read(folder)[1].items() if n.startswith("mtp.")}
    mixing = [own.pop(f"{name}.weight") for name in _OWN[:3]]
    config = copy.deepcopy(target.config)
    config.update({"num_hidden_layers": 1, "layer_types": ["full_attention"]})
    state = {f"model.{name}": weight for name, weight in own.items()}
    state["model.embed_tokens.weight"] = target.model.embed_tokens.weight
    state["lm_head.weight"] = target.lm_head.weight
    model, report = type(target).from_pretrained(
        None, config=config, state_dict=state, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model.requires_grad_(False), *mixing


def _following(target, parts, states, tokens):
    layer, mixer, *norms = parts
    both = [
        rms_norm(x, x.shape[-1:], 1 + weight, target.config.rms_norm_eps)
        for x, weight in zip((layer.model.embed_tokens(tokens), states), norms, strict=True)
    ]
    mixed = linear(torch.cat(both, dim=-1), mixer)
    return layer.model(inputs_embeds=mixed, use_cache=False).last_hidden_state


def trained():
    """The dense checkpoint, with a layer that has learnt from the target's own replies."""

    def build(folder):
        torch.manual_seed(0)
        source, greedy = tiny(DENSE), {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        target = transformers.AutoModelForCausalLM.from_pretrained(source).requires_grad_(False)
        prompts = torch.randint(512, (24, 4))
        texts = target.generate(prompts, max_new_tokens=1000, **greedy)
        states = target.model(texts).last_hidden_state
        layer, mixer, *_ = parts = copy.deepcopy(_layer(target, source))
        own = dict(layer.model.layers.named_parameters("mtp.layers")) | {"mtp.fc.weight": mixer}
        optimizer = torch.optim.Adam([weight.requires_grad_() for weight in own.values()], 3e-3)
        for batch in torch.randint(24, (150, 1)):
            found = _following(target, parts, states[batch, :-1], texts[batch, 1:])
            wanted = target.lm_head(states[batch, 1:]).softmax(dim=2)
            cross_entropy(target.lm_head(found).mT, wanted.mT).backward()
            optimizer.step()
            optimizer.zero_grad()
        config, weights = checkpoints.read(source)
        mtp.save(folder, config, weights | own, beside=source)

    return checkpoints.cached_folder("trained-qwen3.5", build, __file__)


def mtp_drafts(target, folder, states, tokens, count):
    """`states` are the target's after its final norm, for all of `tokens` but the last."""
    parts, tokens = _layer(target, folder), tokens[1:]
    for _ in range(count):
        following = _following(target, parts, states, torch.tensor([tokens]))[:, -1:]
        tokens.append(int(target.lm_head(following).argmax()))
        states = torch.cat([states, following], dim=1)
    return tokens[-count:]
