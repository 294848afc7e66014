"""The compressed-tensors format, in which config.json gives each group of layers a scheme."""

from typing import TYPE_CHECKING, Any

from torch import nn

from vllm_ascend_spec.ascend.quantization.formats.base import QuantFormat, UnservedError
from vllm_ascend_spec.ascend.quantization.schemes.base import QuantScheme
from vllm_ascend_spec.ascend.quantization.schemes.w8a8.scheme import W8A8

if TYPE_CHECKING:
    from compressed_tensors.quantization import QuantizationArgs
    from vllm.model_executor.models.utils import WeightsMapper

# Some releases save zero points even where the quantization is symmetric.
_DYNAMIC = W8A8(required=("weight_scale",), optional=("weight_zero_point",))
_STATIC = W8A8(
    required=("weight_scale", "input_scale"), optional=("weight_zero_point", "input_zero_point")
)
_ASYMMETRIC = W8A8(
    required=("weight_scale", "input_scale", "input_zero_point"), optional=("weight_zero_point",)
)
_FUSED = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
    "fused_qkv_a_proj": ["q_a_proj", "kv_a_proj_with_mqa"],
    "in_proj_qkvz": ["in_proj_qkv", "in_proj_z"],
    "in_proj_ba": ["in_proj_b", "in_proj_a"],
}
# A group may select layers by the class that they had when they were quantized, so vLLM is asked
# about this module in place of its own.
_PLAIN_LINEAR = nn.Linear(1, 1, device="meta")


def _scheme(weights: Any, inputs: Any) -> QuantScheme:
    """Returns the scheme for a group's two `QuantizationArgs`. `inputs` may be None."""
    floats = f" (FP{weights.num_bits})" if weights.type == "float" else ""
    name = f"W{weights.num_bits}A{inputs.num_bits if inputs else 16}{floats}"
    if name == W8A8.name and inputs.type == "int":
        return _w8a8(weights, inputs)
    raise UnservedError(f"{name} quantization")


def _w8a8(weights: "QuantizationArgs", inputs: "QuantizationArgs") -> W8A8:
    if weights.strategy not in ("channel", "tensor") or not weights.symmetric:
        raise UnservedError("W8A8 whose weights are asymmetric, or scaled in groups or blocks")
    if inputs.dynamic and inputs.strategy == "token" and inputs.symmetric:
        return _DYNAMIC
    if not inputs.dynamic and inputs.strategy == "tensor":
        return _STATIC if inputs.symmetric else _ASYMMETRIC
    symmetry = "symmetric" if inputs.symmetric else "asymmetric"
    timing = "dynamic" if inputs.dynamic else "static"
    raise UnservedError(
        f"W8A8 whose inputs are {symmetry}, {timing} and scaled by {inputs.strategy}"
    )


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
        scheme = _scheme(group.weights, group.input_activations)
        packing = group.format or config["format"]
        if packing not in ("int-quantized", "naive-quantized"):
            raise UnservedError(f"{scheme.name} in the format {packing}")


class CompressedTensors(QuantFormat):
    """Uses vLLM's own config only to find each layer's group, since its methods need CUDA."""

    name = "compressed-tensors"
    schemes = (_DYNAMIC, _STATIC, _ASYMMETRIC)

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

    def apply_vllm_mapper(self, hf_to_vllm_mapper: "WeightsMapper") -> None:
        self._groups.apply_vllm_mapper(hf_to_vllm_mapper)

    def scheme_of(self, layer: nn.Module, prefix: str) -> QuantScheme | None:
        # Routed experts all take the scheme of the first expert's down projection.
        if down_proj := getattr(layer, "ckpt_down_proj_name", None):
            prefix = f"{prefix}.0.{down_proj}"
        return self.scheme_named(prefix)

    def scheme_named(self, layer: str) -> QuantScheme | None:
        group = self._groups.get_scheme_dict(_PLAIN_LINEAR, layer)
        return group and _scheme(group["weights"], group["input_activations"])
