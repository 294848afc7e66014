"""Checkpoints as ModelSlim's QuaRot leaves them: the same function, on hidden states h @ Q."""

import re
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.support import checkpoints, mtp, quantized

FILE = "optional/quarot.safetensors"
# A layer that reads the hidden states -> the norm before it, whose weight it takes over.
_READERS = {
    r"self_attn\.([qkv]|q_a|kv_a)_proj\w*\.weight": "input_layernorm.weight",
    r"self_attn\.indexer\.(wk|weights_proj)\.weight": "input_layernorm.weight",
    r"mlp\..*(gate|gate_proj|up_proj)\.weight": "post_attention_layernorm.weight",
    r"shared_head\.head\.weight": "shared_head.norm.weight",
    r"^lm_head\.weight": "model.norm.weight",
}


def _rotated(weights, q):
    weights = {name: weight.float() for name, weight in weights.items()}
    weights.setdefault("lm_head.weight", weights["model.embed_tokens.weight"])
    result = {}
    for name, weight in weights.items():
        for reader, norm in _READERS.items():
            if re.search(reader, name):
                weight = weight * weights[re.sub(reader, norm, name)] @ q
        if name.endswith("embed_tokens.weight"):
            weight = weight @ q
        if name.endswith("eh_proj.weight"):
            norms = [weights[name.replace("eh_proj", norm)] for norm in ("enorm", "hnorm")]
            weight = weight * torch.cat(norms) @ torch.block_diag(q, q)
        if re.search(r"(o|down|eh)_proj\.weight", name):
            weight = q.T @ weight
        is_folded = name.endswith("norm.weight") and ".self_attn." not in name
        result[name] = torch.ones_like(weight) if is_folded else weight
    return result


def rotated(source, says_so=True, **options):
    """In W8A8, unless `floats` says otherwise. Without `says_so`, no drafter can know."""

    def build(folder):
        config, weights = checkpoints.read(source)
        torch.manual_seed(0)
        q = torch.linalg.qr(torch.randn(config["hidden_size"], config["hidden_size"]))[0]
        turned, notes = _rotated(weights, q), {}
        if says_so:
            Path(folder, FILE).parent.mkdir()
            save_file({"global_rotation": q.contiguous()}, Path(folder, FILE))
            notes["optional"] = {"quarot": {"rotation_map": {"global_rotation": FILE}}}
        if says_so and any("eh_proj" in name for name in weights):
            turned["rot.weight"] = q.T * weights["model.norm.weight"] @ q
            notes["is_rot_used"] = True
        config |= {"tie_word_embeddings": False}
        layout = quantized.LAYOUTS["ascend-dynamic"]
        quantized.write(folder, config, turned, layout, **options, **notes)
        quantized.copy_tokenizer(source, folder)

    name = "-".join(["rotated", Path(source).name[-40:], str(says_so), *options])
    return checkpoints.cached_folder(name, build, __file__)


def with_one_final_norm(source):
    """A GLM whose MTP layer ends in the target's norm, as `rot` takes it to in later passes."""

    def build(folder):
        config, weights = checkpoints.read(source)
        layer = f"model.layers.{config['num_hidden_layers']}.shared_head"
        weights[f"{layer}.norm.weight"] = weights["model.norm.weight"]
        weights[f"{layer}.head.weight"] = weights["lm_head.weight"]
        mtp.save(folder, config, weights, beside=source)

    return checkpoints.cached_folder(f"one-norm-{Path(source).name}", build, __file__)


def as_glm(source):
    """A MiMo as a GLM with the same replies and first drafts, whose routed experts add nothing.

    GLM's MTP layer reads the state after the final norm. That norm's weight is here a row of random
    signs, which the layers after it undo.
    """

    def build(folder):
        config, given = checkpoints.read(source)
        depth, size = config["num_hidden_layers"], config["hidden_size"]
        torch.manual_seed(0)
        signs, layer = torch.randn(size).sign(), f"model.layers.{depth}."
        w = {name.replace(mtp.MIMO_PREFIX, layer): each.float() for name, each in given.items()}
        table = w["model.embed_tokens.weight"]
        w["lm_head.weight"] = table * w["model.norm.weight"] * signs
        w[f"{layer}shared_head.head.weight"] = (
            table * w.pop(f"{layer}final_layernorm.weight") * signs
        )
        w["model.norm.weight"] = w[f"{layer}shared_head.norm.weight"] = signs
        w[f"{layer}hnorm.weight"] = w.pop(f"{layer}hidden_layernorm.weight") * signs
        w[f"{layer}enorm.weight"] = w.pop(f"{layer}token_layernorm.weight")
        w[f"{layer}eh_proj.weight"] = w.pop(f"{layer}input_proj.weight").roll(size, dims=1)
        for mlp in (f"model.layers.{index}.mlp." for index in (depth - 1, depth)):
            w[f"{mlp}gate.weight"] = torch.zeros(4, size)
            w[f"{mlp}gate.e_score_correction_bias"] = torch.zeros(4)
            for part in ("gate_proj.weight", "up_proj.weight", "down_proj.weight"):
                shared = w[f"{mlp}shared_experts.{part}"] = w.pop(mlp + part)
                w |= {f"{mlp}experts.{index}.{part}": 0 * shared for index in range(4)}
        config |= {"architectures": ["Glm4MoeForCausalLM"], "model_type": "glm4_moe"}
        config |= {"n_routed_experts": 4, "num_experts_per_tok": 1, "head_dim": 64}
        config |= {"moe_intermediate_size": config["intermediate_size"]}
        config |= {"first_k_dense_replace": depth - 1, "partial_rotary_factor": 1.0}
        mtp.save(folder, config | {"tie_word_embeddings": False}, w, beside=source)

    return checkpoints.cached_folder(f"as-glm-{Path(source).parent.name}", build, __file__)
