"""Chooses the layers that take adapters, and refuses an adapter that would be applied in part."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import nn
from vllm.config import VllmConfig
from vllm.lora.lora_model import LoRAModel
from vllm.lora.request import LoRARequest
from vllm.lora.utils import is_in_target_modules
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.models.utils import is_pp_missing_parameter
from vllm.model_executor.utils import get_packed_modules_mapping

from vllm_ascend_spec import upstream
from vllm_ascend_spec.ascend.attention.latent.layer import LatentAttentionLayer
from vllm_ascend_spec.ascend.families import GUEST_MODE
from vllm_ascend_spec.ascend.lora.products import NO_ADAPTER, AdapterProducts, fuse_factors

# The layers that take no adapter: a pattern of their names -> their description in the error.
_UNADAPTED = {
    # The routed experts run as one operator, and ranks may exchange the rows of the whole block.
    r"\.(experts|shared_experts?|shared_expert_gate|gate|router)(\.|$)": "experts or their router",
    r"\.kv_b_proj$": "the projection that latent attention absorbs",
    r"\.conv1d$": "a convolution",
    r"(^|\.)(embed_tokens|lm_head)$": "the embedding or the LM head",
}


def _why_unadapted(name: str) -> str | None:
    return next((what for pattern, what in _UNADAPTED.items() if re.search(pattern, name)), None)


class Adapters(LRUCacheWorkerLoRAManager):
    """vLLM's manager of a worker's adapters, which leaves it to the runner to map the rows."""

    products: AdapterProducts

    def create_lora_manager(self, model: nn.Module, vllm_config: VllmConfig) -> Any:
        """Wraps the model's layers in place, and returns the model."""
        self._packed_names = get_packed_modules_mapping(model)
        names = [
            name
            for name, layer in model.named_modules()
            if isinstance(layer, LinearBase) and self._is_wanted(name) and not _why_unadapted(name)
        ]
        if not names:
            raise ValueError(
                f"--lora-target-modules is {self.lora_config.target_modules}, and no such layer of "
                "the model takes an adapter. Name projections of attention or of a dense MLP."
            )
        with upstream.temporarily(self.lora_config, target_modules=names):
            super().create_lora_manager(model, vllm_config)
        for layer in self._adapter_manager.modules.values():
            fuse_factors(layer)
            self.products = layer.punica_wrapper  # All layers share it.
        upstream.decorate(self._adapter_manager, "activate_adapter", self._activate)
        for parent in model.modules():
            for child in parent.children():
                if isinstance(child, LatentAttentionLayer):
                    child.use_projections_of(parent)
        return model

    def _activate(self, activate: Callable[[int], bool], adapter_id: int) -> bool:
        if is_new := activate(adapter_id):
            for layer in self._adapter_manager.modules.values():
                layer.lora_a_stacked.pack()
                layer.lora_b_stacked.pack()
        return is_new

    def _is_wanted(self, name: str) -> bool:
        return is_in_target_modules(name, self.lora_config.target_modules, self._packed_names)

    def places_of(self, ids: np.ndarray) -> np.ndarray:
        """Returns where each of these active adapters is on the device. Id 0 is the base model."""
        places = np.full(len(ids), NO_ADAPTER)
        for place, adapter in enumerate(self._adapter_manager.lora_index_to_id):
            if adapter is not None:
                places[ids == adapter] = place
        return places

    def _load_adapter(self, lora_request: LoRARequest) -> LoRAModel:
        adapter = super()._load_adapter(lora_request)
        manager = self._adapter_manager
        known = set(manager.modules).union(*manager.packed_modules.values())
        subject = f"The LoRA adapter {lora_request.lora_name!r} ({lora_request.lora_path})"
        for name, factors in adapter.loras.items():
            if not self._is_wanted(name):  # The operator has asked to leave it out.
                continue
            if what := _why_unadapted(name):
                raise ValueError(
                    f"{subject} adapts {what} ({name}), which vllm-ascend-spec cannot serve. Merge "
                    f"it into the weights, or train it without such layers. {GUEST_MODE}"
                )
            if name not in known and not is_pp_missing_parameter(f"{name}.", manager.model):
                raise ValueError(
                    f"{subject} adapts {name}, and the model has no such layer. Use an adapter "
                    "that was trained for this model."
                )
            # Every row is multiplied by every B, so a NaN would reach other users' replies.
            if not all(
                f is not None and f.isfinite().all() for f in (factors.lora_a, factors.lora_b)
            ):
                raise ValueError(
                    f"{subject} lacks a factor of {name}, or has one that is not finite in "
                    f"{self.lora_config.lora_dtype}. Save it again from its training run."
                )
        return adapter
