"""ModelSlim's layout, in which a description file gives each tensor a label."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn
from vllm.transformers_utils.repo_utils import get_hf_file_bytes

from vllm_ascend_spec.ascend.quantization.formats.base import (
    UNREAD,
    QuantFormat,
    UnservedError,
    is_projection,
)
from vllm_ascend_spec.ascend.quantization.schemes.base import QuantScheme

DESCRIPTION = "quant_model_description.json"
_CALIBRATED = ("input_scale", "input_offset", "deq_scale", "quant_bias")
SCHEMES = {
    "FLOAT": None,
    "W8A8": QuantScheme(_CALIBRATED, ("weight_scale", "weight_offset")),
    "W8A8_DYNAMIC": QuantScheme(("weight_scale",), ("weight_offset",)),
    # Static only on an instance that decodes what another has prefilled.
    "W8A8_MIX": QuantScheme(("weight_scale",), ("weight_offset", *_CALIBRATED)),
}
_CACHE_KEYS = ("kv_cache_type", "kv_quant_type", "fa_quant_type", "indexer_quant_type")
_NORM = re.compile(r"norm(_hidden|_embedding)?(\.module)?$")  # always floats, whatever its label
# The norms that are vLLM's plain one, to which we can add a bias.
_TAKES_A_BIAS = re.compile(r"(?<!linear_attn\.)norm(_hidden|_embedding)?$")
# A decoder layer's norm -> the projections that read it.
_READERS = {"input_layernorm": "self_attn.qkv_proj", "post_attention_layernorm": "mlp.gate_up_proj"}
# These take a checkpoint's name for a layer, and vLLM's, to the same name.
_SPELLINGS = {
    r"^model\.(language_model\.)?|mtp_block\.": "",
    r"^midlayer\.": "layers.0.",
    r"block_sparse_moe": "mlp",
    r"\.experts\..*": ".experts",
    r"\.[qkv]_proj$": ".qkv_proj",
    r"\.(gate|up)_proj$": ".gate_up_proj",
    r"\.in_proj_(qkv|z)$": ".in_proj_qkvz",
    r"\.in_proj_[ab]$": ".in_proj_ba",
}


def read_description(model: str, revision: str | None) -> dict[str, Any] | None:
    # Older releases add the format to the name, as in quant_model_description_w8a8.json.
    older = sorted(Path(model).glob(DESCRIPTION.replace(".json", "_*.json")))
    text = get_hf_file_bytes(DESCRIPTION, model, revision)
    if text is None and len(older) == 1:
        text = older[0].read_bytes()
    if text is None:
        return None
    try:
        description = json.loads(text)
    except ValueError as error:
        raise ValueError(
            f"The {DESCRIPTION} of {model} is not JSON ({error}). Download it again."
        ) from None
    if not isinstance(description, dict) or not _labels(description):
        raise ValueError(f"The {DESCRIPTION} of {model} labels no weights. Download it again.")
    return description


def _labels(description: dict[str, Any]) -> dict[str, str]:
    weights = (name for name in description if name.endswith(".weight"))
    return {name.removesuffix(".weight"): str(description[name]) for name in weights}


def _common_name(layer: str) -> str:
    for pattern, replacement in _SPELLINGS.items():
        layer = re.sub(pattern, replacement, layer)
    return layer


def _refuse_other_tensors(description: dict[str, Any], labels: dict[str, str]) -> None:
    """A key with a dot is a tensor's or a module's. A quantized one must belong to a weight."""
    for key, label in description.items():
        layer, _, kind = key.rpartition(".")
        if not layer or label == "FLOAT" or key.startswith(UNREAD) or _NORM.search(layer):
            continue
        if kind == "quant_type":
            raise UnservedError(f"quantized attention ({key} is {label})")
        if not (layer in labels and is_projection(layer) and str(label) in SCHEMES):
            raise UnservedError(f"an int8 {layer}" if kind == "weight" else f"{key} as {label}")


def add_biases(model: nn.Module) -> None:
    """Before it loads. Smoothing adds a bias to a norm, and takes it out again by a bias in each
    projection that reads the norm. vLLM drops a bias that the model's config does not announce."""
    from vllm.model_executor.layers.linear import LinearBase

    layers = [layer for layer in model.modules() if isinstance(layer, LinearBase)]
    layouts = (layer.quant_config for layer in layers if isinstance(layer.quant_config, ModelSlim))
    if (layout := next(layouts, None)) is None:
        return
    for layer in layers:
        if layer.bias is None and layout.has_bias(layer.prefix):
            zeros = torch.zeros_like(layer.weight[:, 0], dtype=layer.params_dtype)
            layer.bias = nn.Parameter(zeros, requires_grad=False)
            layer.bias.output_dim, layer.bias.weight_loader = 0, layer.weight_loader


class ModelSlim(QuantFormat):
    name = "ascend"

    def __init__(self, description: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.description = description or {}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ModelSlim":
        return cls(config)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> Any:
        """Older releases also put the description, or a part of it, into config.json."""
        is_ours = user_quant == cls.name or _labels(hf_quant_cfg)
        return cls.name if is_ours and not hf_quant_cfg.get("quant_method") else None

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        self.description = read_description(model_name, revision) or self.description
        self.labels = _labels(self.description)
        if not self.labels:
            raise ValueError(
                f"The quantization is 'ascend', but {model_name} has no {DESCRIPTION}. Put "
                "ModelSlim's beside the weights, or drop that setting if they are floats."
            )
        self.labels = {name: each for name, each in self.labels.items() if not _NORM.search(name)}
        if others := sorted(set(self.labels.values()) - SCHEMES.keys()):
            raise UnservedError(f"{' and '.join(others)} quantization")
        for key in filter(self.description.get, _CACHE_KEYS):
            raise UnservedError(f"a quantized KV cache ({key} {self.description[key]})")
        _refuse_other_tensors(self.description, self.labels)
        self._by_common_name: dict[str, str] = {}
        for layer, label in self.labels.items():
            if (other := self._by_common_name.setdefault(_common_name(layer), label)) != label:
                raise ValueError(
                    f"In {model_name}, {layer} is {label}, but vLLM fuses it with a layer that is "
                    f"{other}. Quantize q, k and v alike, gate and up alike, and a layer's experts "
                    "alike. In a recurrent layer, qkv goes with z, and a with b."
                )
        # vLLM numbers an EAGLE head's layers after the target's.
        self._first_layer = getattr(hf_config, "target_layer_count", 0)
        loaded = (self.name_to_load(key) or "" for key in self.description if key.endswith(".bias"))
        biased = {name.removesuffix(".bias") for name in loaded}
        norms = {name for name in biased if _TAKES_A_BIAS.search(name)}
        if getattr(hf_config, "model_type", None) == "minimax_m2":  # see ascend/models/minimax.py
            norms = {name for name in norms if "self_attn" not in name}
        projections = {name for name in biased if is_projection(name) and ".experts." not in name}
        self._biased, self.has_norm_biases = norms | projections, bool(norms)
        self._biased_by_common_name = set(map(_common_name, projections))

    def _common_name_of(self, prefix: str) -> str:
        """Of one of vLLM's layers."""
        name = _common_name(prefix.removeprefix("draft_model."))
        name = re.sub(r"(?<=^layers\.)\d+", lambda n: str(int(n[0]) - self._first_layer), name)
        if name not in self._by_common_name:  # vLLM calls MiMo's MTP layer one more of the target's
            name = re.sub(r"^layers\.\d+", "mtp_layers.0", name)
        return name

    def scheme_of(self, layer: Any, prefix: str) -> QuantScheme | None:
        return SCHEMES[self._by_common_name.get(self._common_name_of(prefix), "FLOAT")]

    def scheme_named(self, layer: str) -> QuantScheme | None:
        return SCHEMES[self.labels.get(layer, "FLOAT")]

    def has_bias(self, prefix: str) -> bool:
        return self._common_name_of(prefix) in self._biased_by_common_name

    def adds_bias_to(self, layer: str) -> bool:
        return layer in self._biased

    def saved_as(self, name: str) -> str:
        """Older releases save a smoothed norm `X` as `X.module` too. In the oldest, `X` itself is
        the norm as it was before, for projections that were left as floats."""
        norm, _, kind = name.rpartition(".")
        if f"{norm}.module.weight" not in self.description or not _NORM.search(norm):
            return name
        layer, _, own = norm.rpartition(".")
        readers = self._by_common_name.get(_common_name(f"{layer}.{_READERS.get(own)}"))
        return name if readers == "FLOAT" else f"{norm}.module.{kind}"

    def name_to_load(self, name: str) -> str | None:
        own = name.replace("norm.module.", "norm.")
        if name == self.saved_as(own):
            return own
        return None if name in self.description else name  # a copy, or a stranger
