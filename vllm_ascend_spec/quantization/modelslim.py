"""ModelSlim's layout, in which a description file gives each tensor a label."""

import json
import re
from typing import Any

from vllm.transformers_utils.repo_utils import get_hf_file_bytes

from vllm_ascend_spec.quantization.layout import Layout, UnservedError, require_projection
from vllm_ascend_spec.quantization.scheme import Scheme

DESCRIPTION = "quant_model_description.json"
_CALIBRATED = ("input_scale", "input_offset", "deq_scale", "quant_bias")
SCHEMES = {
    "FLOAT": None,
    "W8A8": Scheme(_CALIBRATED, ("weight_scale", "weight_offset")),
    "W8A8_DYNAMIC": Scheme(("weight_scale",), ("weight_offset",)),
    # Static only on an instance that decodes what another has prefilled.
    "W8A8_MIX": Scheme(("weight_scale",), ("weight_offset", *_CALIBRATED)),
}
_CACHE_KEYS = ("kv_cache_type", "kv_quant_type", "fa_quant_type", "indexer_quant_type")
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
    text = get_hf_file_bytes(DESCRIPTION, model, revision)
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


class ModelSlim(Layout):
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
        if others := sorted(set(self.labels.values()) - SCHEMES.keys()):
            raise UnservedError(f"{' and '.join(others)} quantization")
        for key in filter(self.description.get, _CACHE_KEYS):
            raise UnservedError(f"a quantized KV cache ({key} {self.description[key]})")
        self.has_norm_biases = any(name.endswith("norm.bias") for name in self.description)
        self._by_common_name: dict[str, str] = {}
        for layer, label in self.labels.items():
            if SCHEMES[label]:
                require_projection(layer)
            if (other := self._by_common_name.setdefault(_common_name(layer), label)) != label:
                raise ValueError(
                    f"In {model_name}, {layer} is {label}, but vLLM fuses it with a layer that is "
                    f"{other}. Quantize q, k and v alike, gate and up alike, and a layer's experts "
                    "alike. In a recurrent layer, qkv goes with z, and a with b."
                )
        # vLLM numbers an EAGLE head's layers after the target's.
        self._first_layer = getattr(hf_config, "target_layer_count", 0)

    def scheme_of(self, layer: Any, prefix: str) -> Scheme | None:
        name = _common_name(prefix)
        name = re.sub(r"(?<=^layers\.)\d+", lambda n: str(int(n[0]) - self._first_layer), name)
        if name not in self._by_common_name:  # vLLM calls MiMo's MTP layer one more of the target's
            name = re.sub(r"^layers\.\d+", "mtp_layers.0", name)
        return SCHEMES[self._by_common_name.get(name, "FLOAT")]

    def says_int8(self, layer: str) -> bool:
        return self.labels.get(layer, "FLOAT") != "FLOAT"
