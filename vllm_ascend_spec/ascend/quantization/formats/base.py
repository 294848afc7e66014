"""What the layouts share. Every process of vLLM imports this, so its layers are imported late."""

import re
from abc import abstractmethod
from typing import Any, ClassVar

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from vllm_ascend_spec.ascend.quantization.rotation import MTP_MATRIX
from vllm_ascend_spec.ascend.quantization.schemes.base import QuantScheme

# The layers that may be int8, as checkpoints name them. Tables and routers may not.
_PROJECTION = re.compile(
    r"(^|\.)((q|k|v|qkv|o|gate|up|gate_up|down|out)_proj|in_proj_(qkvz?|z|ba?|a)|w[123]|fc)$"
)
UNREAD = "model.visual."  # only text is served


class UnservedError(ValueError):
    """Its text names a format that is valid, and that we lack."""


def is_projection(layer: str) -> bool:
    return bool(_PROJECTION.search(layer))


class QuantFormat(QuantizationConfig):
    name: ClassVar[str]

    @abstractmethod
    def scheme_of(self, layer: Any, prefix: str) -> QuantScheme | None:
        """None for a layer of floats."""

    @abstractmethod
    def scheme_named(self, layer: str) -> QuantScheme | None:
        """Of a projection, by the checkpoint's own name for it."""

    def adds_bias_to(self, layer: str) -> bool:
        """Whether quantizing gave it a bias that we serve, though its model may have none."""
        return False

    def saved_as(self, name: str) -> str:
        """The checkpoint's name for a tensor of the model."""
        return name

    def name_to_load(self, name: str) -> str | None:
        """The model's name for a tensor of the checkpoint, or None for a spare copy."""
        return name

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        from vllm.model_executor.layers.fused_moe import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

        from vllm_ascend_spec.ascend.quantization.schemes.w8a8 import experts, linear

        prefix = prefix.removeprefix("draft_model.")  # which no checkpoint's names have
        if isinstance(layer, LinearBase):
            scheme = self.scheme_of(layer, prefix) if is_projection(prefix) else None
            if scheme is None:
                return UnquantizedLinearMethod()
            return (linear.StaticLinear if scheme.is_static else linear.DynamicLinear)(scheme)
        if isinstance(layer, RoutedExperts) and (scheme := self.scheme_of(layer, prefix)):
            return experts.Int8Experts(layer.moe_config, scheme)
        return None

    @staticmethod
    def get_checkpoint_weight_mapper() -> Any:
        from vllm.model_executor.models.utils import WeightsMapper

        return WeightsMapper(orig_to_new_prefix={MTP_MATRIX: None})  # not the target's

    def get_name(self) -> Any:
        return self.name

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []
