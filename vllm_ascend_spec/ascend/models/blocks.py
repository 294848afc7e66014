"""vLLM's DFlash and DSpark heads, whose context it would work out with CUDA's operators."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.models.qwen3_dflash import DFlashQwen3ForCausalLM, DFlashQwen3Model
from vllm.model_executor.models.qwen3_dspark import Qwen3DSparkForCausalLM, Qwen3DSparkModel

from vllm_ascend_spec.ascend.quantization import rotation


class _Backbone(DFlashQwen3Model):
    _fused_kv_weight: Any
    _fused_kv_bias: Any
    _context_kv_proj: Any

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        for own in (layer.self_attn for layer in self.layers):
            # vLLM has one causality for a group of the cache, which here may hold layers of both
            # kinds. It also lends a layer with no window the target's.
            own.attn.impl.causal, own.attn.impl.window = own.causal, own.sliding_window
            own.attn.sliding_window = own.sliding_window

    def _build_fused_kv_buffers(self) -> None:
        """As a layer, the product for all keys and values takes our operator."""
        super()._build_fused_kv_buffers()
        weight, bias = self._fused_kv_weight, self._fused_kv_bias
        if weight is None:  # quantized layers make their own
            return
        with torch.device("meta"):
            layer = ReplicatedLinear(*weight.T.shape, bias=bias is not None, return_bias=False)
        for name, values in (("weight", weight), ("bias", bias)):
            if values is not None:
                setattr(layer, name, torch.nn.Parameter(values, requires_grad=False))
        self._context_kv_proj, self._fused_kv_weight, self._fused_kv_bias = layer, None, None

    def _normalize_context_states(self, context_states: Tensor) -> Tensor:
        return self.hidden_norm(context_states)

    def _normalize_context_k(self, all_k: Tensor) -> Tensor:
        pairs = zip(self.layers, all_k, strict=True)
        return torch.stack([layer.self_attn.k_norm(keys) for layer, keys in pairs])

    def _apply_context_rope(self, all_k: Tensor, context_positions: Tensor) -> None:
        keys = all_k.view(-1, self._kv_size)  # [layers * tokens, kv_heads * head]
        positions, rotate = (
            context_positions.repeat(len(all_k)),
            self.layers[0].self_attn.rotary_emb,
        )
        # The operator must have a query too, so it gets one head.
        keys.copy_(rotate(positions, keys[:, : self._head_dim], keys)[1])


class _MarkovBackbone(_Backbone, Qwen3DSparkModel):
    pass


class _Head:
    model: Any

    def turn_states_back_by(self, matrix: Tensor) -> None:
        """Each of the target's layers by itself."""
        self.unrotate = rotation.product_with(matrix, self.model.norm.weight)
        self.model.fc.register_forward_pre_hook(
            lambda fc, given: self.unrotate(given[0].view(-1, len(matrix))).view_as(given[0])
        )

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        given = {name: each for name, each in weights if not name.startswith("confidence_head.")}
        if self.draft_id_to_target_id is None:  # type: ignore[attr-defined]
            given.pop("d2t", None)  # it drafts from the whole vocabulary
        super().load_weights(given.items())  # type: ignore[misc]


class DFlash(_Head, DFlashQwen3ForCausalLM):
    model_cls = _Backbone


class DSpark(_Head, Qwen3DSparkForCausalLM):
    model_cls = _MarkovBackbone

    def markov_embed(self, token_ids: Tensor) -> Tensor:
        """The target's vocabulary may have more padding."""
        return super().markov_embed(token_ids.clamp(max=self.config.vocab_size - 1))
