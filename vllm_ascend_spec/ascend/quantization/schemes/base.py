"""The interface of a weight scheme: what a quantized layer stores, and how it computes."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from vllm.model_executor.layers.fused_moe import FusedMoEConfig, FusedMoEMethodBase
    from vllm.model_executor.layers.linear import LinearMethodBase


@dataclass(frozen=True)
class QuantScheme(ABC):
    """One way to quantize a layer, such as W8A8.

    A subclass defines the arithmetic. An instance lists the tensors that one checkpoint format
    saves beside the weight, each by the last part of its name, such as `weight_scale`.

    Every vLLM process imports the schemes, so they import their layers only when asked for one.
    """

    name: ClassVar[str]
    weight_dtype: ClassVar[str]  # the stored weight's type as safetensors names it, such as "I8"
    weight_dtype_name: ClassVar[str]  # the same type in error messages, such as "int8"
    outputs_per_row: ClassVar[int] = 1  # of the stored weight

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()

    @property
    def is_static(self) -> bool:
        """Whether the inputs have a calibrated scale. Otherwise each token gets its own."""
        return "input_scale" in self.required

    @abstractmethod
    def stored_shape(
        self, kind: str, float_shape: tuple[int, ...], found_shape: tuple[int, ...]
    ) -> tuple[int, ...]:
        """Returns the shape that one of a layer's tensors must have in the checkpoint.

        `kind` is "weight" or one of the tensors beside it, and `float_shape` is the shape of the
        unquantized weight. `found_shape` is the shape in the files, or () if the tensor is
        missing. A scheme that accepts several shapes returns that one if it is among them.
        """

    @abstractmethod
    def linear_method(self) -> "LinearMethodBase":
        """Builds the quantization method of one linear layer."""

    @abstractmethod
    def experts_method(self, moe: "FusedMoEConfig") -> "FusedMoEMethodBase":
        """Builds the quantization method of one layer's routed experts."""
