"""ModelSlim's format, in which a description file labels each tensor with its scheme."""

import json
import re
from pathlib import Path
from statistics import mode
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from vllm.transformers_utils.repo_utils import get_hf_file_bytes

from vllm_ascend_spec.ascend.quantization.formats.base import (
    VISION_PREFIXES,
    QuantFormat,
    UnservedError,
    is_projection,
)
from vllm_ascend_spec.ascend.quantization.schemes.base import QuantScheme
from vllm_ascend_spec.ascend.quantization.schemes.w4a8.scheme import W4A8
from vllm_ascend_spec.ascend.quantization.schemes.w8a8.scheme import W8A8

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

DESCRIPTION = "quant_model_description.json"
_CALIBRATED = ("input_scale", "input_offset", "deq_scale", "quant_bias")
_W4A8 = "W4A8_DYNAMIC"
# A label in the description -> its scheme.
SCHEMES: dict[str, QuantScheme | None] = {
    "FLOAT": None,
    "W8A8": W8A8(required=_CALIBRATED, optional=("weight_scale", "weight_offset")),
    "W8A8_DYNAMIC": W8A8(required=("weight_scale",), optional=("weight_offset",)),
    # This is static only on the decode instance of a disaggregated server, so here it is dynamic.
    "W8A8_MIX": W8A8(required=("weight_scale",), optional=("weight_offset", *_CALIBRATED)),
    _W4A8: W4A8(required=("weight_scale",), optional=("weight_offset",)),
}
_CACHE_KEYS = ("kv_cache_type", "kv_quant_type", "fa_quant_type")
_INT8_INDEXER = "INT8_DYNAMIC"  # It marks an indexer that may have an int8 cache.
# W4A8's bias is computed anew from each rank's weights. An indexer rotates by Hadamard's matrix, as
# in vllm-ascend, and any rotation of both its queries and its keys gives the same scores.
_UNUSED = (".scale_bias", ".indexer.q_rot", ".indexer.k_rot")
# A norm is never quantized, whatever its label says.
_NORM = re.compile(r"norm(_hidden|_embedding)?(\.module)?$")
# The norms that vLLM builds as its plain norm layer, to which we can add a bias.
_TAKES_A_BIAS = re.compile(r"(?<!linear_attn\.)(?<!indexer\.k_)norm(_hidden|_embedding)?$")
# A decoder layer's norm -> the projections that read it.
_READERS = {"input_layernorm": "self_attn.qkv_proj", "post_attention_layernorm": "mlp.gate_up_proj"}
# These substitutions map a checkpoint's name for a layer and vLLM's to one canonical name. Layers
# that vLLM fuses share that name.
_SPELLINGS = {
    r"^(language_model\.)?model\.(language_model\.)?|mtp_block\.": "",
    r"^midlayer\.": "layers.0.",
    r"block_sparse_moe": "mlp",
    r"\.experts\..*": ".experts",
    r"\.([qkv]_proj|q_a_proj|kv_a_proj_with_mqa|fused_qkv_a_proj)$": ".qkv_proj",
    r"\.(gate|up)_proj$": ".gate_up_proj",
    r"\.in_proj_(qkv|z)$": ".in_proj_qkvz",
    r"\.in_proj_[ab]$": ".in_proj_ba",
}


def read_description(model: str, revision: str | None) -> dict[str, Any] | None:
    """Returns the contents of the checkpoint's description file, or None if it has none."""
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


def _is_quantizable(layer: str) -> bool:
    return is_projection(layer) or layer.endswith(".experts")


def _labels(description: dict[str, Any]) -> dict[str, str]:
    """Returns the label of each layer that has a weight. Some keys are the layer's bare name."""
    bare = {key: label for key, label in description.items() if "." in key and _is_quantizable(key)}
    weights = (name for name in description if name.endswith(".weight"))
    labels = bare | {name.removesuffix(".weight"): description[name] for name in weights}
    return {layer: str(label) for layer, label in labels.items()}


def _canonical_name(layer: str) -> str:
    for pattern, replacement in _SPELLINGS.items():
        layer = re.sub(pattern, replacement, layer)
    return layer


def _refuse_other_tensors(description: dict[str, Any], labels: dict[str, str]) -> None:
    """Refuses any quantized tensor or module that does not belong to a projection's weight."""
    for key, label in description.items():
        layer, _, kind = key.rpartition(".")
        # A key without a dot is a setting, and names no tensor or module.
        if not layer or label == "FLOAT" or key.startswith(VISION_PREFIXES) or _NORM.search(layer):
            continue
        if key.endswith(_UNUSED) or (layer.endswith(".indexer") and label == _INT8_INDEXER):
            continue
        if kind == "quant_type":
            raise UnservedError(f"quantized attention ({key} is {label})")
        scheme = SCHEMES.get(str(label))
        if scheme and (_is_quantizable(key) or (layer in labels and is_projection(layer))):
            continue
        if scheme and kind == "weight":
            raise UnservedError(f"an {scheme.weight_dtype_name} {layer}")
        raise UnservedError(f"{key} as {label}")


def _refuse_other_w4a8(description: dict[str, Any], labels: dict[str, str]) -> None:
    layers = [layer for layer, label in labels.items() if label == _W4A8]
    if layers and description.get("group_size"):
        raise UnservedError(f"W4A8 with a scale for each group of {description['group_size']}")
    for layer in (layer for layer in layers if ".experts." not in f"{layer}."):
        raise UnservedError(f"{_W4A8} outside the routed experts, as in {layer}")


def add_biases(model: nn.Module) -> None:
    """Gives the model's projections the bias parameters that smoothing needs, before it loads.

    Smoothing adds a bias to a norm, and cancels it with a bias in each projection that reads the
    norm. vLLM would drop those, since the model's config does not announce them.
    """
    from vllm.model_executor.layers.linear import LinearBase

    layers = [layer for layer in model.modules() if isinstance(layer, LinearBase)]
    formats = (layer.quant_config for layer in layers if isinstance(layer.quant_config, ModelSlim))
    if (quant_format := next(formats, None)) is None:
        return
    for layer in layers:
        if layer.bias is None and quant_format.has_bias(layer.prefix):
            zeros = torch.zeros_like(layer.weight[:, 0], dtype=layer.params_dtype)
            layer.bias = nn.Parameter(zeros, requires_grad=False)
            layer.bias.output_dim = 0
            layer.bias.weight_loader = layer.weight_loader


class ModelSlim(QuantFormat):
    name = "ascend"
    schemes = tuple(scheme for scheme in SCHEMES.values() if scheme)

    def __init__(self, description: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.description = description or {}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ModelSlim":
        return cls(config)

    @classmethod
    def override_quantization_method(
        cls,
        hf_quant_cfg: dict[str, Any],
        user_quant: str | None,
        hf_config: "PreTrainedConfig | None" = None,
    ) -> str | None:
        """Claims a config.json into which an older release put all or part of the description."""
        is_ours = user_quant == cls.name or _labels(hf_quant_cfg)
        return cls.name if is_ours and not hf_quant_cfg.get("quant_method") else None

    def maybe_update_config(
        self,
        model_name: str,
        hf_config: "PreTrainedConfig | None" = None,
        revision: str | None = None,
    ) -> None:
        """Reads and checks the description. vLLM calls this before it asks about any layer."""
        self.description = read_description(model_name, revision) or self.description
        self.labels = _labels(self.description)
        if not self.labels:
            raise ValueError(
                f"The quantization is 'ascend', but {model_name} has no {DESCRIPTION}. Put "
                "ModelSlim's beside the weights, or drop that setting if they are floats."
            )
        self.labels = {
            name: label
            for name, label in self.labels.items()
            if not (_NORM.search(name) or name.startswith(VISION_PREFIXES))
        }
        if others := sorted(set(self.labels.values()) - SCHEMES.keys()):
            raise UnservedError(f"{' and '.join(others)} quantization")
        for key in filter(self.description.get, _CACHE_KEYS):
            raise UnservedError(f"a quantized KV cache ({key} {self.description[key]})")
        if (indexer := self.description.get("indexer_quant_type")) not in (None, "", _INT8_INDEXER):
            raise UnservedError(f"an indexer in {indexer} (indexer_quant_type)")
        _refuse_other_w4a8(self.description, self.labels)
        _refuse_other_tensors(self.description, self.labels)
        marked = (key for key, label in self.description.items() if label == _INT8_INDEXER)
        self._int8_indexers = {_canonical_name(key.rpartition(".")[0]) for key in marked} - {""}
        self._index_labels(model_name)
        # vLLM numbers an EAGLE head's layers after the target's.
        self._first_layer = getattr(hf_config, "target_layer_count", 0)
        self._find_biases(getattr(hf_config, "model_type", None))

    def _index_labels(self, model_name: str) -> None:
        """Indexes the labels by canonical name, and refuses fused layers whose labels differ."""
        self._label_by_canonical_name: dict[str, str] = {}
        for layer, label in self.labels.items():
            other = self._label_by_canonical_name.setdefault(_canonical_name(layer), label)
            if other != label:
                raise ValueError(
                    f"In {model_name}, {layer} is {label}, but vLLM fuses it with a layer that is "
                    f"{other}. Quantize q, k and v alike, gate and up alike, and a layer's experts "
                    "alike. In a recurrent layer, qkv goes with z, and a with b. In latent "
                    "attention, q_a_proj goes with kv_a_proj_with_mqa."
                )

    def _find_biases(self, model_type: str | None) -> None:
        """Notes which norms and projections have a bias in the checkpoint that we can add."""
        loaded = (self.name_to_load(key) or "" for key in self.description if key.endswith(".bias"))
        biased = {name.removesuffix(".bias") for name in loaded}
        norms = {name for name in biased if _TAKES_A_BIAS.search(name)}
        if model_type == "minimax_m2":
            # Its query and key norms are computed in ascend/models/minimax.py, without a bias.
            norms = {name for name in norms if "self_attn" not in name}
        projections = {name for name in biased if is_projection(name) and ".experts." not in name}
        self._biased = norms | projections
        self.has_norm_biases = bool(norms)
        self._biased_canonical_names = set(map(_canonical_name, projections))

    def _canonical_name_of(self, prefix: str) -> str:
        """Returns the canonical name of the vLLM layer with this prefix."""
        name = _canonical_name(prefix.removeprefix("draft_model."))
        name = re.sub(r"(?<=^layers\.)\d+", lambda n: str(int(n[0]) - self._first_layer), name)
        if name not in self._label_by_canonical_name:
            # vLLM names MiMo's MTP layer as if it were one more layer of the target.
            name = re.sub(r"^layers\.\d+", "mtp_layers.0", name)
        return name

    def scheme_of(self, layer: nn.Module, prefix: str) -> QuantScheme | None:
        return SCHEMES[self._label_by_canonical_name.get(self._canonical_name_of(prefix), "FLOAT")]

    def scheme_named(self, layer: str) -> QuantScheme | None:
        label = self.labels.get(layer)
        if (
            label is None and ".experts." in layer
        ):  # One key may stand for all of a layer's experts.
            label = self._label_by_canonical_name.get(_canonical_name(layer))
        return SCHEMES[label or "FLOAT"]

    def experts_scheme(self) -> QuantScheme | None:
        labels = self._label_by_canonical_name
        return SCHEMES[mode([labels[n] for n in labels if n.endswith(".experts")] or ["FLOAT"])]

    def has_bias(self, prefix: str) -> bool:
        return self._canonical_name_of(prefix) in self._biased_canonical_names

    def adds_bias_to(self, layer: str) -> bool:
        return layer in self._biased

    def keeps_float_keys(self, indexer: str) -> bool:
        """A description that marks any indexer exempts those that it does not mark."""
        name = _canonical_name(indexer.removeprefix("draft_model."))
        return bool(self._int8_indexers) and name not in self._int8_indexers

    def saved_as(self, name: str) -> str:
        """Picks one of the two copies that older releases save of a smoothed norm `X`.

        `X.module` is the smoothed norm. In the oldest releases, `X` itself is the norm before
        smoothing, which is the right one for projections that were not quantized.
        """
        norm, _, kind = name.rpartition(".")
        if f"{norm}.module.weight" not in self.description or not _NORM.search(norm):
            return name
        layer, _, norm_name = norm.rpartition(".")
        reader = _canonical_name(f"{layer}.{_READERS.get(norm_name)}")
        is_read_in_floats = self._label_by_canonical_name.get(reader) == "FLOAT"
        return name if is_read_in_floats else f"{norm}.module.{kind}"

    def name_to_load(self, name: str) -> str | None:
        if name.endswith(_UNUSED):
            return None
        plain_name = name.replace("norm.module.", "norm.")
        if name == self.saved_as(plain_name):
            return plain_name
        # The norm's other copy is spare. A tensor that the description lacks keeps its name, so
        # that the accounting reports it.
        return None if name in self.description else name
