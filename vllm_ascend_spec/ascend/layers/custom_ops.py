"""Registers our norms, activations, rotary embeddings and experts as vLLM's out-of-tree layers."""

from functools import cache
from typing import Any, Protocol, runtime_checkable

from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.custom_op import CustomOp, PluggableLayer
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.utils import set_weight_attrs

from vllm_ascend_spec.ascend.layers import MAY_BE_ABSENT
from vllm_ascend_spec.ascend.layers.experts import Experts, ExpertsRunner
from vllm_ascend_spec.ascend.ops.operators.add_rms_norm import add_rms_norm
from vllm_ascend_spec.ascend.ops.operators.rms_norm import rms_norm
from vllm_ascend_spec.ascend.ops.operators.rotary import rotary
from vllm_ascend_spec.ascend.ops.operators.swiglu import swiglu

# These differ only in the cos/sin table that they compute, so one forward method serves them all.
_ROTARY_CLASSES = (
    rotary_embedding.RotaryEmbedding,
    rotary_embedding.Llama3RotaryEmbedding,
    rotary_embedding.YaRNScalingRotaryEmbedding,
    rotary_embedding.LinearScalingRotaryEmbedding,
    rotary_embedding.DynamicNTKScalingRotaryEmbedding,
)


@runtime_checkable
class _MayHaveNormBiases(Protocol):
    """A quantization format whose smoothing may have given the norms a bias."""

    has_norm_biases: bool


class _Norm(CustomOp):
    """The forward pass of both RMS norms, with the optional bias of a quantized checkpoint."""

    weight: Any
    variance_epsilon: float

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # ModelSlim's smoothing can give some norms a bias, which vLLM would silently drop.
        self._adds_bias = False
        quant_config = get_current_vllm_config().quant_config
        if isinstance(quant_config, _MayHaveNormBiases) and quant_config.has_norm_biases:
            self.bias = nn.Parameter(self.weight.new_zeros(len(self.weight)), requires_grad=False)
            set_weight_attrs(self.bias, {"weight_loader": self._load_bias, MAY_BE_ABSENT: True})

    def _load_bias(self, bias: Tensor, values: Tensor) -> None:
        bias.data.copy_(values)
        self._adds_bias = bool(values.any())

    def forward_oot(
        self, x: Tensor, residual: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        if residual is None:
            normed = rms_norm(x, self.weight, self.variance_epsilon)
        else:
            # Sequence parallelism gathers the two side by side.
            x, residual = x.contiguous(), residual.contiguous()
            normed, residual = add_rms_norm(x, residual, self.weight, self.variance_epsilon)
        if self._adds_bias:
            normed = normed + self.bias
        return normed if residual is None else (normed, residual)


class AscendRMSNorm(_Norm, RMSNorm):
    pass


class AscendGemmaRMSNorm(_Norm, GemmaRMSNorm):
    """Adds 1 to the weight as it is loaded.

    The checkpoint stores the weight minus 1, but Ascend's operators take the weight itself.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.weight.dummy_weight_value = 1.0
        # On a reload, vLLM passes the parameter by the name `param`.
        self.weight.weight_loader = lambda param, values: param.data.copy_(values.float() + 1)


def _swiglu(self: SiluAndMul, x: Tensor) -> Tensor:
    return swiglu(x)


def _rotate(
    self: rotary_embedding.RotaryEmbedding, positions: Tensor, query: Tensor, key: Tensor
) -> tuple[Tensor, Tensor]:
    table = self._match_cos_sin_cache_dtype(query)
    interleaved = not self.is_neox_style
    return rotary(positions, query, key, table, self.head_size, interleaved)


@cache
def register_custom_ops() -> None:
    """Registers the layers with vLLM. Only the first call in a process does anything."""
    forwards = {SiluAndMul: _swiglu} | dict.fromkeys(_ROTARY_CLASSES, _rotate)
    for base, forward in forwards.items():
        subclass = type(f"Ascend{base.__name__}", (base,), {"forward_oot": forward})
        CustomOp.register_oot(subclass, name=base.__name__)
    CustomOp.register_oot(AscendRMSNorm, name="RMSNorm")
    CustomOp.register_oot(AscendGemmaRMSNorm, name="GemmaRMSNorm")
    CustomOp.register_oot(Experts, name="UnquantizedFusedMoEMethod")
    PluggableLayer.register_oot(ExpertsRunner, name="MoERunner")
