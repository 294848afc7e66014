"""What a W8A8 layer stores, and which methods compute it."""

from math import prod
from typing import TYPE_CHECKING

from vllm_ascend_spec.ascend.quantization.schemes.base import QuantScheme

if TYPE_CHECKING:
    from vllm.model_executor.layers.fused_moe import FusedMoEConfig, FusedMoEMethodBase
    from vllm.model_executor.layers.linear import LinearMethodBase


class W8A8(QuantScheme):
    name = "W8A8"
    weight_dtype = "I8"
    weight_dtype_name = "int8"

    def stored_shape(
        self, kind: str, float_shape: tuple[int, ...], found_shape: tuple[int, ...]
    ) -> tuple[int, ...]:
        if kind == "weight":
            return float_shape
        # Any other tensor has a value for each output, or one for all, in any shape.
        outputs = float_shape[0]
        return found_shape if prod(found_shape) in (1, outputs) else (outputs, 1)

    def linear_method(self) -> "LinearMethodBase":
        from vllm_ascend_spec.ascend.quantization.schemes.w8a8 import linear

        return linear.StaticLinear(self) if self.is_static else linear.DynamicLinear(self)

    def experts_method(self, moe: "FusedMoEConfig") -> "FusedMoEMethodBase":
        from vllm_ascend_spec.ascend.quantization.schemes.w8a8 import experts

        return (experts.StaticExperts if self.is_static else experts.Int8Experts)(moe, self)
