"""Checkpoints with the keys and the tensor names that others publish, and random weights.

Each file in tests/checkpoints/published/ holds one config.json with all its keys, its sizes shrunk,
and the names of its tensors. It says where each was read. Nothing here uses vLLM.
"""

import hashlib
import json
import re
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support import blocks, checkpoints, mtp, quantized

FOLDER = Path(__file__).parents[1] / "ascend/checkpoint/published"
WITH_MTP = ["mimo", "glm-4.5", "glm-4.7", "qwen3.5", "qwen3.5-moe", "qwen3-next"]
TARGETS = ["llama", "mistral", "qwen2", "qwen3", "granite", "qwen3-moe", "mixtral", "minimax"]
TARGETS += ["granitemoe", *WITH_MTP]
SPARSE, KIMIS = ["deepseek-v3.2", "glm-5"], ["kimi-k2", "kimi-k2.5"]
LATENT = ["deepseek-v3", "glm-4.7-flash", *SPARSE, *KIMIS]
TARGETS += LATENT
WITH_MTP += [name for name in LATENT if name not in KIMIS]
HEADS = {
    "authors-eagle": "eagle",
    **{f"{name}-eagle3": "eagle3" for name in ("authors", "angelslim", "specforge")},
    **{f"{name}-eagle3": "eagle3" for name in ("modelopt", "speculators", "speculators-0.9")},
    **{f"{name}-dflash": "dflash" for name in ("z-lab", "z-lab-sliding", "deepspec")},
    **{f"{name}-dspark": "dspark" for name in ("specforge", "deepspec", "speculators")},
    **{f"{name}-mlp": "mlp_speculator" for name in ("ibm", "ibm-tied")},
}
HEADS_TARGET = "qwen3"
_KIMIS_TEXT = "language_model."
_QWEN_MTP = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")


def record(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def _is_named(tensor, pattern, depth):
    """{N} stands for a layer's number, and {E} for an expert's."""
    pattern = re.escape(pattern.replace("{depth}", str(depth)))
    return re.fullmatch(re.sub(r"\\\{[NE]\\\}", r"\\d+", pattern), tensor)


def _published_part(name, weights):
    """Those of `weights` that the checkpoint has. It must have no other."""
    own = record(name)
    depth, patterns = own["config"].get("num_hidden_layers"), own["tensors"]

    def fits(tensor, pattern):
        is_of_mtp = tensor.startswith(f"model.layers.{depth}.")
        return is_of_mtp == ("{depth}" in pattern) and _is_named(tensor, pattern, depth)

    unmatched = [p for p in patterns if not any(fits(tensor, p) for tensor in weights)]
    assert not unmatched, unmatched
    return {n: w for n, w in weights.items() if any(fits(n, p) for p in patterns)}


def _cached(name, build):
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(FOLDER.iterdir()))))
    return checkpoints.cached_folder(f"published-{name}-{digest.hexdigest()[:6]}", build, __file__)


def _random_model(config, folder):
    """transformers saves it under the names that it was first published with."""
    sizes = {key: value for key, value in config.items() if key not in ("auto_map", "model_type")}
    is_mimo = config["model_type"] == "mimo"  # which transformers knows only as Qwen2
    kind = getattr(transformers, "Qwen2ForCausalLM" if is_mimo else config["architectures"][0])
    model = kind(kind.config_class(**json.loads(json.dumps(sizes)))).requires_grad_(False)
    for name, weight in model.state_dict().items():
        if name.endswith("A_log"):
            weight.copy_(torch.linspace(-6, 1, len(weight)))
        elif weight.dim() == 1:  # norms and biases, which start out neutral
            weight += 0.2 * torch.randn_like(weight)
        else:
            weight.normal_(std=0.1)
    model.save_pretrained(folder)
    return checkpoints.read(folder)[1]


def _qwen_mtp_layer(weights):
    last = {name.partition(".layers.3.")[2]: each.shape for name, each in weights.items()}
    shapes = {f"mtp.layers.0.{name}": shape for name, shape in last.items() if name}
    shapes |= {f"mtp.{name}.weight": (128,) for name in _QWEN_MTP} | {"mtp.fc.weight": (128, 256)}
    return {name: 0.1 * torch.randn(shape) for name, shape in shapes.items()}


def _stacked_experts(weights):
    """Qwen3.5 stacks those of its decoder."""
    stacked = {}
    for name in (name for name in weights if name.endswith(".experts.0.down_proj.weight")):
        block = name.removesuffix(".0.down_proj.weight")
        gate, up, down = (
            torch.stack([weights[f"{block}.{index}.{part}_proj.weight"] for index in range(4)])
            for part in ("gate", "up", "down")
        )
        stacked |= {f"{block}.gate_up_proj": torch.cat([gate, up], 1), f"{block}.down_proj": down}
    return stacked


def target(name):
    def build(folder):
        torch.manual_seed(TARGETS.index(name))
        config = record(name)["config"]
        weights = _random_model(config["text_config"] if name == "kimi-k2.5" else config, folder)
        if name in LATENT:
            weights["lm_head.weight"][20:26] *= 3  # so that some drafts are accepted
        if name == "kimi-k2.5":
            weights = {_KIMIS_TEXT + tensor: each for tensor, each in weights.items()}
            weights |= {n: torch.ones(32) for n in record(name)["tensors"] if _KIMIS_TEXT not in n}
        elif name.startswith("qwen3") and name in WITH_MTP:
            weights |= _qwen_mtp_layer(weights) | _stacked_experts(weights)
        elif name in WITH_MTP:
            weights |= mtp.random_layer(config, weights)
            layer = f"model.layers.{config['num_hidden_layers']}."
            for table in ("embed_tokens.weight", "shared_head.head.weight"):
                weights[layer + table] = 0.1 * torch.randn(512, 128)
            if name in LATENT:
                weights[f"{layer}shared_head.head.weight"][20:26] *= 3
        beside = checkpoints.tiny("small-vocabulary")
        mtp.save(folder, config, _published_part(name, weights), beside)
        if name == "mimo":
            Path(folder, "configuration_mimo.py").write_text(mtp._MIMO_CONFIG)

    return _cached(name, build)


def has_own_code(folder):
    return Path(folder, "configuration_mimo.py").exists()


def for_transformers(name):
    """The same, but that transformers knows MiMo only as Qwen2, and Kimi's text as DeepSeek's."""

    def build(folder):
        config, weights = checkpoints.read(target(name))
        config = config.get("text_config", config)
        del config["auto_map"]
        config["model_type"] = "qwen2" if name == "mimo" else "deepseek_v3"
        weights = {tensor.removeprefix(_KIMIS_TEXT): each for tensor, each in weights.items()}
        mtp.save(folder, config, weights, beside=target(name))

    return _cached(f"{name}-relabelled", build) if name in ("mimo", *KIMIS) else target(name)


def _head_weights(config):
    """Every tensor that a head of its kind may have, under each of its names."""
    if "n_predict" in config:
        shapes = {"emb.{}.weight": (512, 64), "head.{}.weight": (512, 64), "ln.{}.bias": (64,)}
        shapes |= {"proj.{}.weight": (64, 64), "ln.{}.weight": (64,)}
        tied = {name: 0.1 * torch.randn(shape) for name, shape in shapes.items()}
        w = {
            f"speculator.{name.format(stage)}": each
            if config.get("tie_weights")
            else each.roll(stage)
            for name, each in tied.items()
            for stage in range(config["n_predict"])
        }
        return w | {"speculator.proj.0.weight": 0.1 * torch.randn(64, 128)}
    sizes = {"head_dim": 32, "layer_types": [None]} | config.get("transformer_layer_config", config)
    is_block = "block_size" in config | config.get("dflash_config", {})
    is_eagle3 = "draft_vocab_size" in config and not is_block
    w = blocks.random_weights(sizes, 3 if is_eagle3 else 2, 1.0)
    drafted = config.get("draft_vocab_size") or 512
    w |= {"embed_tokens.weight": 0.1 * torch.randn(512, 128), "fc.bias": 0.1 * torch.randn(128)}
    w |= {"lm_head.weight": 0.1 * torch.randn(drafted, 128), "d2t": 3 * torch.arange(drafted)}
    w["t2d"] = torch.isin(torch.arange(512), 4 * torch.arange(drafted))
    others = {"markov_head.markov_w1.weight": (512, 16), "markov_head.markov_w2.weight": (512, 16)}
    others |= {"confidence_head.proj.weight": (1, 144), "confidence_head.proj.bias": (1,)}
    others |= {"prefix_gru.weight_ih_l0": (96, 128), "prefix_gru.weight_hh_l0": (96, 32)}
    others |= {"embed_proj.0.weight": (128, 160), "embed_proj.2.weight": (512, 128)}
    w |= {name: 0.3 * torch.randn(shape) for name, shape in others.items()}
    if is_eagle3:  # its layer reads the embedding beside the state
        for name in (f"layers.0.self_attn.{part}_proj.weight" for part in "qkv"):
            w[name] = 0.06 * torch.randn(len(w[name]), 256)
        w["layers.0.hidden_norm.weight"] = w["hidden_norm.weight"]
        w["input_norm.weight"] = 1 + 0.2 * torch.randn(3 * 128)
    return w | {name.replace("layers.0.", "midlayer."): each for name, each in w.items()}


def head(name):
    def build(folder):
        torch.manual_seed(0)
        config = record(name)["config"]
        if HEADS.get(name) == "eagle3":  # by default it reads layers of a deeper target
            config |= (
                {} if "eagle_config" in config else {"eagle_aux_hidden_state_layer_ids": [1, 2, 3]}
            )
        checkpoints.write(folder, config, _published_part(name, _head_weights(config)))

    return _cached(name, build)


def read_all(folder):
    """File -> its tensors."""
    return {path: load_file(path) for path in sorted(Path(folder).glob("*.safetensors"))}


def edited(source, folder, remove=(), add=None):
    """A copy with some tensors taken out of its files, and some added to the last."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    files = read_all(folder)
    for path, tensors in files.items():
        kept = {name: each for name, each in tensors.items() if name not in {*remove, *(add or ())}}
        save_file(kept | (add or {}) if path == max(files) else kept, path)
    return str(folder)


def describe(folder, changes):
    """Edits ModelSlim's description. None takes a key out."""
    path = Path(folder, quantized.DESCRIPTION)
    description = json.loads(path.read_text()) | changes
    path.write_text(
        json.dumps({key: each for key, each in description.items() if each is not None})
    )


def smoothed(weights, norms=("input_layernorm", "post_attention_layernorm")):
    """The same function, as ModelSlim's asymmetric smoothing leaves it: each norm shifts its
    output, and the projections that read it take the shift out again."""
    projections = r"(self_attn\.([qkv]|q_a|kv_a)|linear_attn\.in)_proj\w*"
    readers = {"input_layernorm": rf"({projections}|self_attn\.indexer\.(wk|weights_proj))"}
    readers["post_attention_layernorm"] = r"mlp\.(gate|up)_proj"
    weights, generator = dict(weights), torch.Generator().manual_seed(0)
    for name in list(weights):
        layer, norm = name.removesuffix(".weight").rpartition(".")[::2]
        if norm in norms:
            shift = weights[f"{layer}.{norm}.bias"] = 0.5 * torch.randn(128, generator=generator)
            for reader in list(weights):
                if re.fullmatch(rf"{re.escape(layer)}\.{readers[norm]}\.weight", reader):
                    bias = reader.removesuffix("weight") + "bias"
                    weights[bias] = weights.get(bias, 0) - weights[reader].float() @ shift
    return weights


def _modelslim(folder, source, label, weights=None, **options):
    config, own = checkpoints.read(source)
    notes = {"model_quant_type": label, "metadata": {}, "group_size": 0, "optional": {}}
    layouts = {"W8A8": "ascend-static", "W4A8_DYNAMIC": "ascend-w4a8"}
    layout = quantized.LAYOUTS[layouts.get(label, "ascend-dynamic")]
    quantized.write(folder, config, weights or own, layout, source, **options, **notes)
    quantized.copy_tokenizer(source, folder)


def _mix(folder, source, weights=None):
    """Each layer has the tensors of both ways to quantize its input."""
    _modelslim(folder, source, "W8A8_DYNAMIC", weights)
    labels = json.loads(Path(folder, quantized.DESCRIPTION).read_text())
    for path, tensors in read_all(folder).items():
        for name in [name for name, each in tensors.items() if each.dtype == torch.int8]:
            rows, layer = len(tensors[name]), name.removesuffix("weight")
            static = {"input_scale": torch.ones(1), "input_offset": torch.zeros(1)}
            static |= {"deq_scale": torch.ones(rows), "quant_bias": torch.ones(rows).int()}
            tensors |= {layer + kind: each for kind, each in static.items()}
            labels |= {layer + kind: "W8A8_DYNAMIC" for kind in static}
        save_file(tensors, path)
    describe(folder, {key: "W8A8_MIX" for key, each in labels.items() if each == "W8A8_DYNAMIC"})


def _older_modelslim(folder, source):
    """Each norm of a layer is saved twice, and the description's name has the format in it."""
    weights = checkpoints.read(source)[1]
    for name in [name for name in weights if name.endswith("layernorm.weight")]:
        norm = name.removesuffix(".weight")
        weights[f"{norm}.module.weight"] = weights[name]
        weights[f"{norm}.bias"] = weights[f"{norm}.module.bias"] = torch.zeros(128)
    _modelslim(folder, source, "W8A8", weights)
    describe(folder, {name: "W8A8" for name in weights if ".module." in name} | {"version": None})
    Path(folder, quantized.DESCRIPTION).rename(Path(folder, "quant_model_description_w8a8.json"))


def _compressed(folder, source, release, floats=None):
    config, weights = checkpoints.read(source)
    own = record("compressed-tensors")[release]
    quantized.write(folder, config, weights, quantized.LAYOUTS["compressed-dynamic"], floats=floats)
    edited_config = config | {"quantization_config": own}
    Path(folder, "config.json").write_text(json.dumps(edited_config))
    quantized.copy_tokenizer(source, folder)


# Name -> the target in floats, and what writes it in that format.
FORMATS = {
    "ModelSlim W8A8": ("qwen2", lambda *at: _modelslim(*at, "W8A8")),
    "ModelSlim W8A8_DYNAMIC": ("qwen3-moe", lambda *at: _modelslim(*at, "W8A8_DYNAMIC")),
    "ModelSlim with a float MTP layer": (
        "glm-4.7",
        lambda *at: _modelslim(*at, "W8A8_DYNAMIC", floats=r"layers\.4\."),
    ),
    "ModelSlim W8A8_MIX": ("qwen3", _mix),
    "ModelSlim W8A8_MIX, smoothed": (
        "qwen3",
        lambda folder, source: _mix(folder, source, smoothed(checkpoints.read(source)[1])),
    ),
    "ModelSlim, older": ("llama", _older_modelslim),
    "ModelSlim W8A8, latent": ("deepseek-v3", lambda *at: _modelslim(*at, "W8A8")),
    "ModelSlim W4A8_DYNAMIC": ("glm-5", lambda *at: _modelslim(*at, "W4A8_DYNAMIC")),
    "compressed-tensors of 2024": ("llama", lambda *at: _compressed(*at, "2024")),
    "compressed-tensors 0.14": (
        "mixtral",
        lambda *at: _compressed(*at, "0.14", floats="self_attn"),
    ),
}


def in_format(name):
    source, write = FORMATS[name]
    return _cached(re.sub(r"\W+", "-", name), lambda folder: write(folder, target(source)))
