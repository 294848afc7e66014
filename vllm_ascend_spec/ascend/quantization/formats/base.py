"""The base class of the checkpoint formats.

Every vLLM process imports this module, so it imports vLLM's layers only where it uses them.
"""

import re
from abc import abstractmethod
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import nn
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from vllm_ascend_spec.ascend.quantization.schemes.base import QuantScheme

if TYPE_CHECKING:
    from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
    from vllm.model_executor.models.utils import WeightsMapper

# The layers that may be quantized, by their names in a checkpoint or in vLLM. Embeddings, LM heads
# and routers may not, and nor may `kv_b_proj`, which latent attention takes apart.
_PROJECTION = re.compile(
    r"(^|\.)((q|k|v|qkv|o|gate|up|gate_up|down|out)_proj|in_proj_(qkvz?|z|ba?|a)|w[123]|fc"
    r"|(q_[ab]|fused_qkv_a)_proj|kv_a_proj_with_mqa|indexer\.(wq_b|wk|weights_proj))$"
)
# A model for images has its text model under the first, and only that is served.
TEXT_PREFIX = "language_model."
VISION_PREFIXES = ("model.visual.", "vision_tower.", "mm_projector.")
# QuaRot folds the final norm's weight away. This tensor gives it back to an MTP layer.
MTP_MATRIX = "rot.weight"


class UnservedError(ValueError):
    """The checkpoint's quantization is valid but unsupported. The message is a name for it."""


def is_projection(layer: str) -> bool:
    return bool(_PROJECTION.search(layer))


class QuantFormat(QuantizationConfig):
    """Reads a checkpoint's description of its quantization, and maps each layer to a scheme."""

    name: ClassVar[str]  # the value of --quantization
    schemes: ClassVar[tuple[QuantScheme, ...]]  # every scheme that it may give a layer

    @abstractmethod
    def scheme_of(self, layer: nn.Module, prefix: str) -> QuantScheme | None:
        """Returns the scheme of one of vLLM's layers, or None if it is not quantized."""

    @abstractmethod
    def scheme_named(self, layer: str) -> QuantScheme | None:
        """Returns the scheme of a projection, given the checkpoint's name for it."""

    def experts_scheme(self) -> QuantScheme | None:
        """Returns the scheme that most routed experts have, before any layer is built."""
        # A model's first few layers may have no experts.
        return self.scheme_named("model.layers.9.mlp.experts.0.down_proj")

    def adds_bias_to(self, layer: str) -> bool:
        """Whether the quantizer gave the layer a bias that we load, even if the model has none."""
        return False

    def keeps_float_keys(self, indexer: str) -> bool:
        """Whether the quantizer exempts the indexer with this prefix from an int8 cache."""
        return False

    def saved_as(self, name: str) -> str:
        """Returns the checkpoint's name for a tensor of the model."""
        return name

    def name_to_load(self, name: str) -> str | None:
        """Returns the model's name for a tensor of the checkpoint, or None for a spare copy."""
        return name

    def get_quant_method(self, layer: nn.Module, prefix: str) -> "QuantizeMethodBase | None":
        from vllm.model_executor.layers.fused_moe import RoutedExperts
        from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

        prefix = prefix.removeprefix("draft_model.")  # No checkpoint has this prefix of vLLM's.
        if isinstance(layer, LinearBase):
            scheme = self.scheme_of(layer, prefix) if is_projection(prefix) else None
            if scheme is None:
                return UnquantizedLinearMethod()
            return scheme.linear_method()
        if isinstance(layer, RoutedExperts) and (scheme := self.scheme_of(layer, prefix)):
            return scheme.experts_method(layer.moe_config)
        return None

    @staticmethod
    def get_checkpoint_weight_mapper() -> "WeightsMapper":
        from vllm.model_executor.models.utils import WeightsMapper

        # The matrix belongs to the MTP layer, so the target drops it.
        return WeightsMapper(orig_to_new_prefix={MTP_MATRIX: None})

    def get_name(self) -> str:
        return self.name

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []
