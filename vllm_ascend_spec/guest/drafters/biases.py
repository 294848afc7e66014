"""Loads the bias of an EAGLE head's `fc`.

EAGLE's authors train that bias by default. vLLM builds `fc` without one, and silently drops it.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearBase, ReplicatedLinear, UnquantizedLinearMethod

from vllm_ascend_spec.guest.drafters.watch import Stream
from vllm_ascend_spec.logs import logger

_NAME = "fc.bias"


def _can_take(fc: object, bias: Tensor) -> bool:
    return (
        isinstance(fc, ReplicatedLinear)
        and fc.bias is None
        and isinstance(fc.quant_method, UnquantizedLinearMethod)  # Some schemes ignore a bias.
        and bias.shape == (fc.output_size,)
    )


def loading_fc_bias(model: Any, config: Any, stream: Stream) -> Iterator[tuple[str, Tensor]]:
    """Loads `fc.bias` into the head, and yields every other tensor. `config` is the head's.

    The platform's loader must not see the bias. Beside a rotated target, vllm-ascend's would
    multiply it by a matrix that fits only the weight.
    """
    fc: Any = getattr(getattr(model, "model", None), "fc", None)
    if getattr(config, "bias", False):
        _zero_biases(model)
    for name, tensor in stream:
        if name != _NAME or not _can_take(fc, tensor):
            yield name, tensor
            continue
        fc.bias = nn.Parameter(tensor.to(fc.weight, copy=True), requires_grad=False)
        if (operation := getattr(fc, "custom_op", None)) is not None:
            operation.update_attrs()  # vllm-ascend's layers compute through this, which kept None.
        # The config is a key of torch.compile's cache, which may hold this head without its bias.
        config.fc_bias = True
        logger.info("The drafter's %s is loaded, which vLLM alone would drop.", _NAME)


@torch.no_grad()
def _zero_biases(model: nn.Module) -> None:
    """Zeroes the biases that vLLM has built but not initialised, before any is loaded.

    To EAGLE's authors, `"bias": true` means that of `fc`. vLLM gives attention biases for it.
    """
    for layer in model.modules():
        if isinstance(layer, LinearBase) and getattr(layer, "bias", None) is not None:
            layer.bias.zero_()
