"""W8A8: int8 weights and inputs, from ModelSlim's and compressed-tensors' files."""

from vllm.model_executor.layers.quantization import register_quantization_config

from vllm_ascend_spec.ascend.quantization.formats.compressed import CompressedTensors
from vllm_ascend_spec.ascend.quantization.formats.modelslim import ModelSlim

FORMATS = {layout.name: layout for layout in (ModelSlim, CompressedTensors)}


def register() -> None:
    """Only on our own device: vllm-ascend registers the same names."""
    for name, layout in FORMATS.items():
        register_quantization_config(name)(layout)
