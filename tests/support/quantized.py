"""Quantizes a checkpoint into each layout, and computes with the same rounding in transformers.

Nothing here uses vLLM. The reference reads the floats, and none of the files that are written here.
"""

import json
import re
import shutil
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from torch.nn.functional import linear, silu
from transformers import AutoModelForCausalLM

from tests.support import checkpoints

DESCRIPTION = "quant_model_description.json"
_PROJECTION = re.compile(
    r".*\.((q|k|v|o|out|gate|up|down|q_[ab])_proj|kv_a_proj_with_mqa|wq_b|in_proj_(qkvz?|z)|w[123])"
)
# Calibration cannot hold the outliers of this one's input, so recipes leave it dynamic.
_DENSE_DOWN = r".*(mlp|shared_experts?)\.down_proj$"
_EXPERTS_PARTS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}


class Layout(NamedTuple):
    is_modelslim: bool
    is_static: bool = False
    has_offsets: bool = False
    one_scale_a_weight: bool = False
    experts_peak: int = 127  # the integer that an expert's largest weight of a channel becomes
    packs_experts: bool = False


LAYOUTS = {
    "ascend-dynamic": Layout(True),
    "ascend-static": Layout(True, is_static=True, has_offsets=True),
    "compressed-dynamic": Layout(False),
    "compressed-static": Layout(False, is_static=True),
    "compressed-asymmetric": Layout(False, True, has_offsets=True, one_scale_a_weight=True),
    "ascend-w4a8": Layout(True, experts_peak=7, packs_experts=True),
    "ascend-w4a8-as-w8a8": Layout(True, experts_peak=7),  # the same integers, a byte each
}


def _with_products(source, product):
    """transformers' model, whose projections call `product(name, x, weight, bias)`."""

    def mix(name, experts, x, ids, weights):
        total = torch.zeros_like(x)
        for expert in ids.unique().tolist():
            rows, places = torch.where(ids == expert)
            own, (gate, up) = f"{name}.{expert}", experts.gate_up_proj[expert].chunk(2)
            inner = silu(product(f"{own}.gate_proj", x[rows], gate, None))
            inner = inner * product(f"{own}.up_proj", x[rows], up, None)
            result = product(f"{own}.down_proj", inner, experts.down_proj[expert], None)
            total[rows] += result * weights[rows, places, None]
        return total

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).requires_grad_(False)
    for name, module in model.named_modules():
        if _PROJECTION.fullmatch(name):
            module.forward = partial(product, name, weight=module.weight, bias=module.bias)
        elif name.endswith(".experts"):
            module.forward = partial(mix, name, module)
    return model


@cache
def _ranges(source):
    """Of each projection's input, on random tokens."""
    found = {}

    def noting(name, x, weight, bias):
        found[name] = min(float(x.min()), 0), max(float(x.max()), 0)
        return linear(x, weight, bias)

    tokens = torch.randint(512, (2, 100), generator=torch.Generator().manual_seed(0))
    _with_products(source, noting)(tokens)
    return found


def _calibration(source, layout, name):
    """The input's scale and offset, or None if they are dynamic."""
    if not layout.is_static or re.match(_DENSE_DOWN, name):
        return None
    name = re.sub(r"w\d$", lambda part: _EXPERTS_PARTS[part[0]], name)
    name = name.replace("language_model.", "")
    low, high = _ranges(source).get(name.replace("block_sparse_moe", "mlp"), (-4, 5))
    scale = (high - low) / 255 if layout.has_offsets else max(high, -low) / 127
    scale = torch.tensor([scale]).bfloat16().float()  # as checkpoints keep it
    return scale, (-low / scale).round().clamp(max=255) - 128 if layout.has_offsets else 0 * scale


def _rounded(name, weight, layout):
    peak = layout.experts_peak if ".experts." in name else 127
    peaks = weight.abs().amax(dim=(0, 1) if layout.one_scale_a_weight else 1, keepdim=True)
    scales = (peaks.float().clamp(min=1e-8) / peak).bfloat16().float()
    return (weight.float() / scales).round().clamp(-128, 127), scales


def _modelslim_tensors(steps, scales, calibration, bias, for_float16):
    if calibration is None:
        return {"weight_scale": scales, "weight_offset": torch.zeros_like(scales)}
    (scale, offset), both = calibration, calibration[0] * scales[:, 0]
    whole_bias = (0 if bias is None else bias / both) - offset * steps.sum(dim=1)
    return {
        "input_scale": scale,
        "input_offset": offset,
        "deq_scale": both.view(torch.int32).long() if for_float16 else both,
        "quant_bias": whole_bias.round().int(),
    }


def _int4_tensors(name, steps, scales):
    """A byte has two adjacent outputs. The bias of a down projection comes in 16 parts."""
    even, odd = steps.to(torch.int8).unflatten(0, (-1, 2)).unbind(dim=1)
    parts = 16 if name.endswith(("down_proj", "w2")) else 1
    bias = 8 * (steps * scales).unflatten(1, (parts, -1)).sum(dim=2)
    return {"weight": odd << 4 | even & 15, "scale_bias": bias}


def _compressed_tensors(layout, scales, calibration):
    tensors = {"weight_scale": scales[0] if layout.one_scale_a_weight else scales}
    if calibration:
        tensors["input_scale"] = calibration[0]
    if calibration and layout.has_offsets:
        tensors["input_zero_point"] = calibration[1].to(torch.int8)
    return tensors


def _compressed_config(layout):
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme

    groups = {"dynamic": preset_name_to_scheme("W8A8", ["Linear"]).model_dump()}
    groups["dynamic"]["weights"]["strategy"] = "tensor" if layout.one_scale_a_weight else "channel"
    if layout.is_static:
        inputs = {"num_bits": 8, "strategy": "tensor", "symmetric": not layout.has_offsets}
        groups["static"] = groups["dynamic"] | {"input_activations": inputs}
        groups["dynamic"]["targets"] = [f"re:{_DENSE_DOWN}"]
    ignore = ["lm_head", r"re:.*\.(shared_expert_)?gate$", "re:.*fc$", "re:.*in_proj_(a|ba?)$"]
    ignore += [r"re:.*\.(kv_b_proj|wk|weights_proj)$"]
    config = QuantizationConfig(config_groups=groups, format="int-quantized", ignore=ignore)
    return config.model_dump(mode="json")


def _unstacked(weights):
    """Granite stacks a layer's experts, and a quantizer saves them one by one."""
    found = {}
    for name, weight in weights.items():
        block, _, kind = name.removesuffix("_linear.weight").rpartition(".")
        if not name.endswith("_linear.weight"):
            found[name] = weight
            continue
        parts = ("gate_proj", "up_proj") if kind == "input" else ("down_proj",)
        for expert, own in enumerate(weight):
            for part, each in zip(parts, own.chunk(len(parts)), strict=True):
                found[f"{block}.experts.{expert}.{part}.weight"] = each
    return found


def write(folder, config, weights, layout, source=None, for_float16=False, floats=None, **notes):
    """`floats` matches the layers to leave as they are. `notes` go into ModelSlim's description."""
    weights = dict(weights) if floats == "." else _unstacked(weights)
    labels = dict.fromkeys(weights, "FLOAT")
    for name in [key.removesuffix(".weight") for key in weights if key.endswith(".weight")]:
        if not _PROJECTION.fullmatch(name) or (floats and re.search(floats, name)):
            continue
        steps, scales = _rounded(name, weights[f"{name}.weight"], layout)
        calibration, bias = _calibration(source, layout, name), weights.get(f"{name}.bias")
        if layout.is_modelslim:
            tensors = _modelslim_tensors(steps, scales, calibration, bias, for_float16)
        else:
            tensors = _compressed_tensors(layout, scales, calibration)
        tensors["weight"], label = steps.to(torch.int8), "W8A8" if calibration else "W8A8_DYNAMIC"
        if layout.packs_experts and ".experts." in name:
            tensors, label = tensors | _int4_tensors(name, steps, scales), "W4A8_DYNAMIC"
        for kind, tensor in tensors.items():
            weights[f"{name}.{kind}"], labels[f"{name}.{kind}"] = tensor, label
    if not layout.is_modelslim:
        config = config | {"quantization_config": _compressed_config(layout)}
        return checkpoints.write(folder, config, weights)
    Path(folder, "config.json").write_text(json.dumps(config))
    labels.pop("rot.weight", None)
    Path(folder, DESCRIPTION).write_text(json.dumps({"version": "1.0.0", **notes, **labels}))
    files = {name: f"quant_model_weights-{i % 2 + 1}.safetensors" for i, name in enumerate(weights)}
    for file in set(files.values()):
        own = {name: w.contiguous().clone() for name, w in weights.items() if files[name] == file}
        save_file(own, Path(folder, file))
    index = json.dumps({"weight_map": files})
    Path(folder, "quant_model_weights.safetensors.index.json").write_text(index)


def copy_tokenizer(source, folder):
    for path in Path(source).glob("[tg]*.json"):
        shutil.copyfile(path, Path(folder, path.name))


def quantized(source, layout, **options):
    def build(folder):
        write(folder, *checkpoints.read(source), LAYOUTS[layout], source, **options)
        copy_tokenizer(source, folder)

    name = "-".join([layout, Path(source).name[-32:], *options])
    return checkpoints.cached_folder(name, build, __file__)


_engines_rows = []


def record_rounding():
    """In an engine's process, before it starts."""
    from vllm_ascend_spec.ascend.ops.operators.table import OPERATORS

    def recording(body, *args):
        result = body(*args)
        _engines_rows.append((result[0] if isinstance(result, tuple) else result).clone())
        return result

    for name in ("dynamic_quant", "static_quant", "quant_sort_by_expert", "quant_grouped_swiglu"):
        OPERATORS[name].on_cpu = partial(recording, OPERATORS[name].on_cpu)


def rounded_rows(llm):
    """By their width, since the last call."""
    widths = {each.shape[1] for each in _engines_rows}
    found = {n: torch.cat([each for each in _engines_rows if each.shape[1] == n]) for n in widths}
    _engines_rows.clear()
    return found


def _round(steps, candidates):
    """The last bit of a float decides a tie, and a step's difference there spreads until it is as
    large as quantization's own error. So a tie goes the way that it went in the engine's row."""
    own = steps.round()
    if candidates is None:
        return own
    rows, halved_squares = candidates
    near = rows[(steps @ rows.T - halved_squares).topk(16).indices]  # in float32 that is rough
    theirs = near[range(len(steps)), (near - steps[:, None]).abs().amax(dim=2).argmin(dim=1)]
    return theirs.where((theirs - steps).abs() < 0.51, own)


def fake_log_probabilities(
    source, layout, texts, engines_rows=None, ways=1, floats=None, biases=(), edit=None
):
    """For each text. Under tensor parallelism, each of `ways` ranks scales its own inputs. `floats`
    matches the layers that are not quantized, and `biases` has those that smoothing has added.
    `edit` is called with transformers' model."""
    layout, biases = LAYOUTS[layout], dict(biases)
    candidates = {}
    for width, rows in (engines_rows or {}).items():
        rows = rows.unique(dim=0).float()
        candidates[width] = rows, rows.square().sum(dim=1) / 2

    def product(name, x, weight, bias):
        bias = biases.get(f"{name}.bias", bias)
        if floats and re.search(floats, name):
            return linear(x, weight, bias)
        (steps, scales), rows = _rounded(name, weight, layout), x.flatten(0, -2)
        if calibration := _calibration(source, layout, name):
            scale, offset = calibration
            if bias is not None and layout.is_modelslim:
                bias = (bias / (scale * scales[:, 0])).round() * scale * scales[:, 0]
        else:
            is_split = re.match(rf"{_DENSE_DOWN}|.*(o|out)_proj", name)
            parts = rows.unflatten(1, (ways if is_split else 1, -1))
            scale = (parts.abs().amax(dim=2, keepdim=True) / 127).expand_as(parts).flatten(1)
            offset = 0
        rows = _round((rows / scale + offset).clamp(-128, 127), candidates.get(rows.shape[1]))
        return linear(((rows - offset) * scale).view_as(x), steps * scales, bias)

    model = _with_products(source, product)
    for name in (name for name in biases if name.endswith("norm.bias")):
        norm = model.get_submodule(name.removesuffix(".bias"))
        norm.register_forward_hook(lambda norm, x, normed, name=name: normed + biases[name])
    if edit:
        edit(model)
    return [model(torch.tensor([text])).logits[0].log_softmax(dim=-1) for text in texts]
