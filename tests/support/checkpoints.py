"""Models for the tests: SmolLM2, variations on it, and tiny random ones. Built once, and cached."""

import hashlib
import json
import os
import shutil
from functools import cache
from pathlib import Path

import torch
import transformers
from filelock import FileLock
from safetensors.torch import load_file, save_file

from tools.fetch_models import fetch

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "vllm-ascend-spec"
smol = cache(fetch)


def cached_folder(name, build, source=__file__):
    """Rebuilds when the source file changes. A build that failed is never used."""
    folder = CACHE / f"{name}-{hashlib.sha256(Path(source).read_bytes()).hexdigest()[:8]}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            unfinished = folder.with_name(f"{folder.name}.unfinished")
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir()
            build(unfinished)
            unfinished.rename(folder)
    return str(folder)


def read(folder):
    config = json.loads(Path(folder, "config.json").read_text())
    return config, load_file(Path(folder, "model.safetensors"))


def write(folder, config, weights):
    Path(folder, "config.json").write_text(json.dumps(config))
    weights = {name: weight.detach().contiguous().clone() for name, weight in weights.items()}
    save_file(weights, Path(folder, "model.safetensors"))


def _copy_tokenizer(folder):
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        shutil.copyfile(Path(smol("135M"), name), Path(folder, name))


def _cut_tokenizer(folder, size):
    """Which also makes an engine start a second sooner."""
    whole = json.loads((path := Path(folder, "tokenizer.json")).read_text())
    vocab = whole["model"]["vocab"] = {t: i for t, i in whole["model"]["vocab"].items() if i < size}
    whole["model"]["merges"] = [m for m in whole["model"]["merges"] if m.replace(" ", "") in vocab]
    path.write_text(json.dumps(whole))


def _pad(weight, dim, size):
    shape = list(weight.shape)
    shape[dim] = size - shape[dim]
    return torch.cat([weight, weight.new_zeros(shape)], dim)


def splittable(source, name):
    """The same function with 12 heads (4 for KV) in place of 9 (3), so that it splits in two."""

    def build(folder):
        config, weights = read(source)
        sizes = {"q_proj": (0, 768), "k_proj": (0, 256), "v_proj": (0, 256), "o_proj": (1, 768)}
        for key in weights:
            if (layer := key.split(".")[-2]) in sizes:
                weights[key] = _pad(weights[key], *sizes[layer])
        heads = {"num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 64}
        write(folder, config | heads, weights)
        _copy_tokenizer(folder)

    return cached_folder(f"splittable-{name}", build)


def with_padded_vocabulary(source, name):
    def build(folder):
        config, weights = read(source)
        size = config["vocab_size"] + 128
        for key in weights.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
            weights[key] = _pad(weights[key], 0, size)
        write(folder, config | {"vocab_size": size}, weights)
        _copy_tokenizer(folder)
        _cut_tokenizer(folder, config["vocab_size"])

    return cached_folder(f"padded-{name}", build)


_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 1e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_GRANITE_SCALES = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}
_EXPERTS = {"num_local_experts": 7, "num_experts_per_tok": 3}
_GLM = {"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3}
_GLM |= {"moe_intermediate_size": 64, "routed_scaling_factor": 2.5, "first_k_dense_replace": 1}
_GLM |= {"head_dim": 128, "attention_bias": True, "use_qk_norm": True}
_QWEN_MOE = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 96}
_QWEN_MOE |= {"head_dim": 128}
_MINIMAX = {"head_dim": 128, "rotary_dim": 64, "bos_token_id": 1, "eos_token_id": 2}
TINY = {
    "llama": ("llama", {"rope_parameters": _LLAMA3_ROPE}),
    "other-llama": ("llama", {}),
    "mistral": ("mistral", {"sliding_window": 40, "head_dim": 128}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 128}),
    "small-vocabulary": ("llama", {}),
    "granite": ("granite", _GRANITE_SCALES | {"vocab_size": 515}),  # which vLLM has to pad
    "qwen3-moe": ("qwen3_moe", _QWEN_MOE | {"norm_topk_prob": True}),
    "glm-4-moe": ("glm4_moe", _GLM),
    "mixtral": ("mixtral", _EXPERTS),
    "minimax-m2": ("minimax_m2", _EXPERTS | _MINIMAX),
    "granitemoe": ("granitemoe", _EXPERTS | _GRANITE_SCALES),
    "unscaled-softmax": ("qwen3_moe", _QWEN_MOE | {"norm_topk_prob": False}),
    "unscaled-sigmoids": ("glm4_moe", _GLM | {"norm_topk_prob": False}),
    "mimo": ("qwen2", {"attention_bias": True, "num_nextn_predict_layers": 1}),
    "whole-vocabulary": ("llama", {"vocab_size": 49152}),  # SmolLM2's
}


def tiny(name):
    def build(folder):
        model_type, own = TINY[name]
        config = transformers.AutoConfig.for_model(
            model_type,
            hidden_size=128,
            intermediate_size=256,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            max_position_embeddings=1024,
            initializer_range=0.1,
            **{"vocab_size": 512} | own,
        )
        torch.manual_seed(list(TINY).index(name))
        model = transformers.AutoModelForCausalLM.from_config(config)
        for weight in model.state_dict().values():
            if weight.dim() == 1:  # norms and biases, which start out neutral
                weight += 0.2 * torch.randn_like(weight)
        model.save_pretrained(folder)
        if name == "mimo":  # which transformers knows only as Qwen2
            model.config.architectures = ["MiMoForCausalLM"]
            model.config.save_pretrained(folder)
        _copy_tokenizer(folder)
        _cut_tokenizer(folder, config.vocab_size)

    return cached_folder(f"tiny-{name}", build)
