"""compressed-tensors' layout, in which config.json gives groups of layers their scheme."""

from typing import Any

from torch import nn

from vllm_ascend_spec.ascend.quantization.formats.base import QuantFormat, UnservedError
from vllm_ascend_spec.ascend.quantization.schemes.base import QuantScheme

_ZEROS = ("weight_zero_point", "input_zero_point")  # some releases save them though symmetric
_DYNAMIC = QuantScheme(("weight_scale",), _ZEROS[:1])
_STATIC = QuantScheme(("weight_scale", "input_scale"), _ZEROS)
_ASYMMETRIC = QuantScheme(("weight_scale", "input_scale", "input_zero_point"), _ZEROS[:1])
_FUSED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
_FUSED |= {"in_proj_qkvz": ["in_proj_qkv", "in_proj_z"], "in_proj_ba": ["in_proj_b", "in_proj_a"]}
# A group may name the class that a layer had when it was quantized.
_A_LINEAR = nn.Linear(1, 1, device="meta")


def _scheme(weights: Any, inputs: Any) -> QuantScheme:
    """Of compressed-tensors' two `QuantizationArgs`."""
    floats = f" (FP{weights.num_bits})" if weights.type == "float" else ""
    name = f"W{weights.num_bits}A{inputs.num_bits if inputs else 16}{floats}"
    if name != "W8A8" or inputs.type != "int":
        raise UnservedError(f"{name} quantization")
    if weights.strategy not in ("channel", "tensor") or not weights.symmetric:
        raise UnservedError("W8A8 whose weights are asymmetric, or scaled in groups or blocks")
    if inputs.dynamic and inputs.strategy == "token" and inputs.symmetric:
        return _DYNAMIC
    if not inputs.dynamic and inputs.strategy == "tensor":
        return _STATIC if inputs.symmetric else _ASYMMETRIC
    kind = ("a" * (not inputs.symmetric) + "symmetric", "dynamic" if inputs.dynamic else "static")
    raise UnservedError(f"W8A8 whose inputs are {', '.join(kind)} and scaled by {inputs.strategy}")


def _refuse_other_formats(config: dict[str, Any]) -> None:
    from compressed_tensors.quantization import QuantizationScheme

    extras = {
        "a quantized KV cache (kv_cache_scheme)": config.get("kv_cache_scheme"),
        "transforms (transform_config)": config.get("transform_config"),
        "sparse weights": (config.get("sparsity_config") or {}).get("targets"),
    }
    for extra in filter(extras.get, extras):
        raise UnservedError(f"compressed-tensors with {extra}")
    for group in map(QuantizationScheme.model_validate, config["config_groups"].values()):
        if group.weights is None or group.output_activations:
            raise UnservedError(f"quantized activations alone, or outputs, in {group.targets}")
        _scheme(group.weights, group.input_activations)
        if (packing := group.format or config["format"]) not in (
            "int-quantized",
            "naive-quantized",
        ):
            raise UnservedError(f"W8A8 in the format {packing}")


class CompressedTensors(QuantFormat):
    """vLLM's own config finds each layer's group. Its methods would need CUDA."""

    name = "compressed-tensors"

    def __init__(self, config: dict[str, Any] | None = None) -> None:
        from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors

        super().__init__()
        try:
            _refuse_other_formats(config or {})
        except UnservedError:
            raise
        except (KeyError, AttributeError, TypeError, ValueError) as error:
            raise ValueError(
                "The quantization is 'compressed-tensors', but config.json has no whole "
                f"quantization_config for it ({error!r}). Use the one that came with the weights."
            ) from None
        self._groups = compressed_tensors.CompressedTensorsConfig.from_config(config)
        self._groups.packed_modules_mapping = _FUSED

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "CompressedTensors":
        return cls(config)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self._groups.apply_vllm_mapper(hf_to_vllm_mapper)

    def scheme_of(self, layer: Any, prefix: str) -> QuantScheme | None:
        if expert_part := getattr(layer, "ckpt_down_proj_name", None):
            prefix = f"{prefix}.0.{expert_part}"
        return self.scheme_named(prefix)

    def scheme_named(self, layer: str) -> QuantScheme | None:
        group = self._groups.get_scheme_dict(_A_LINEAR, layer)
        return group and _scheme(group["weights"], group["input_activations"])
