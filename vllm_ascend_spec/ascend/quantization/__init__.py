"""Quantized checkpoints.

formats/     how a checkpoint says which scheme each layer has: ModelSlim, compressed-tensors
schemes/     what a quantized layer stores, and how it computes: W8A8, W4A8
rotation.py  what a drafter needs under a target that QuaRot has rotated
"""

from vllm.model_executor.layers.quantization import register_quantization_config

from vllm_ascend_spec.ascend.quantization.formats.compressed import CompressedTensors
from vllm_ascend_spec.ascend.quantization.formats.modelslim import ModelSlim

FORMATS = {each.name: each for each in (ModelSlim, CompressedTensors)}
# The safetensors types in which some scheme stores its weights -> their names in error messages.
QUANTIZED_DTYPES = {
    scheme.weight_dtype: scheme.weight_dtype_name
    for quant_format in FORMATS.values()
    for scheme in quant_format.schemes
}


def register() -> None:
    """Registers the formats with vLLM. A guest must not, since vllm-ascend uses the same names."""
    for name, quant_format in FORMATS.items():
        register_quantization_config(name)(quant_format)
