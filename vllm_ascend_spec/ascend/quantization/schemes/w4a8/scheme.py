"""What a W4A8 layer stores, and which method computes it."""

from typing import TYPE_CHECKING

from vllm_ascend_spec.ascend.quantization.schemes.base import QuantScheme

if TYPE_CHECKING:
    from vllm.model_executor.layers.fused_moe import FusedMoEConfig, FusedMoEMethodBase
    from vllm.model_executor.layers.linear import LinearMethodBase


class W4A8(QuantScheme):
    """A byte holds the weights of two adjacent outputs, the even one in its low half."""

    name = "W4A8"
    weight_dtype = "I8"
    weight_dtype_name = "int8"
    outputs_per_row = 2

    def stored_shape(
        self, kind: str, float_shape: tuple[int, ...], found_shape: tuple[int, ...]
    ) -> tuple[int, ...]:
        outputs, inputs = float_shape
        return (outputs // self.outputs_per_row, inputs) if kind == "weight" else (outputs, 1)

    def linear_method(self) -> "LinearMethodBase":
        raise AssertionError("A format refuses W4A8 for any layer but the routed experts.")

    def experts_method(self, moe: "FusedMoEConfig") -> "FusedMoEMethodBase":
        from vllm_ascend_spec.ascend.quantization.schemes.w4a8.experts import Int4Experts

        return Int4Experts(moe, self)
