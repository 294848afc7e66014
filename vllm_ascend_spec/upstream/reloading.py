"""Reaches into vLLM's layerwise reload of weights, and into the engine's calls of its workers."""

import functools
from collections.abc import Callable
from enum import Enum, auto
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn
    from vllm.v1.engine.core import EngineCore


class Reloaded(Enum):
    NOT_AT_ALL = auto()
    IN_PART = auto()
    WHOLE = auto()


def settle_reloaded_layer(layer: "nn.Module") -> Reloaded:
    """Tells how much of a layer's own parameters a reload has brought, just before it finishes.

    It drops what has come of an incomplete layer, whose other parts vLLM would fill with zeros.
    """
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.model_executor.layers.linear import LinearBase
    from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
    from vllm.model_executor.model_loader.reload.meta import SKIP_LOAD_TENSORS

    info = get_layerwise_info(layer)
    if not info.can_load():  # vLLM has processed it already.
        return Reloaded.WHOLE
    if not info.load_numel:
        info.load_numel_total = 0  # Otherwise vLLM warns that it failed to load.
        return Reloaded.NOT_AT_ALL
    # Any other layer may have padding or buffers, which vLLM counts too.
    is_short = isinstance(layer, LinearBase | RoutedExperts)
    needed = {name for name, _ in layer.named_parameters(recurse=False)} - SKIP_LOAD_TENSORS
    if not is_short and needed <= {name for name, _ in info.loaded_weights}:
        return Reloaded.WHOLE
    info.loaded_weights.clear()
    info.load_numel = info.load_numel_total = 0
    return Reloaded.IN_PART


@functools.cache
def after_collective_rpc(consult: Callable[["EngineCore", Any], None]) -> None:
    """Calls `consult(engine, method)` whenever a client's call of the workers has succeeded.

    Trainers replace the weights through such calls, of which vLLM tells the scheduler nothing.
    """
    from vllm.v1.engine.core import EngineCore

    original = EngineCore.collective_rpc

    @functools.wraps(original)
    def collective_rpc(self: EngineCore, method: Any, *args: Any, **kwargs: Any) -> Any:
        results = original(self, method, *args, **kwargs)
        consult(self, method)
        return results

    EngineCore.collective_rpc = collective_rpc
