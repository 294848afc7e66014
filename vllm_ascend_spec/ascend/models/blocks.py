"""vLLM's block heads, with the context's keys and values computed by our operators.

vLLM calls CUDA operators directly for those.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.models.qwen3_dflash import DFlashQwen3ForCausalLM, DFlashQwen3Model
from vllm.model_executor.models.qwen3_dflash2 import (
    DFlash2Qwen3DecoderLayer,
    DFlash2Qwen3ForCausalLM,
    DFlash2Qwen3Model,
    DFlashGroupedConv,
)
from vllm.model_executor.models.qwen3_dspark import Qwen3DSparkForCausalLM, Qwen3DSparkModel

from vllm_ascend_spec.ascend.quantization import rotation


class _Backbone(DFlashQwen3Model):
    _fused_kv_weight: Any
    _fused_kv_bias: Any
    _context_kv_proj: Any

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        for layer in self.layers:
            # vLLM has one causal flag for each KV cache group, but here a group may hold both
            # causal and non-causal layers. vLLM also gives a layer with no window the target's.
            attention = layer.self_attn
            attention.attn.impl.causal = attention.causal
            attention.attn.impl.window = attention.sliding_window
            attention.attn.sliding_window = attention.sliding_window

    def _build_fused_kv_buffers(self) -> None:
        """Wraps the fused KV weight in a linear layer, so that its product uses our operator."""
        super()._build_fused_kv_buffers()
        weight, bias = self._fused_kv_weight, self._fused_kv_bias
        if weight is None:  # Quantized layers build their own projection.
            return
        with torch.device("meta"):
            layer = ReplicatedLinear(*weight.T.shape, bias=bias is not None, return_bias=False)
        for name, values in (("weight", weight), ("bias", bias)):
            if values is not None:
                setattr(layer, name, torch.nn.Parameter(values, requires_grad=False))
        self._context_kv_proj = layer
        self._fused_kv_weight = self._fused_kv_bias = None

    def _normalize_context_states(self, context_states: Tensor) -> Tensor:
        return self.hidden_norm(context_states)

    def _normalize_context_k(self, all_k: Tensor) -> Tensor:
        pairs = zip(self.layers, all_k, strict=True)
        return torch.stack([layer.self_attn.k_norm(keys) for layer, keys in pairs])

    def _apply_context_rope(self, all_k: Tensor, context_positions: Tensor) -> None:
        keys = all_k.view(-1, self._kv_size)  # [layers * tokens, kv_heads * head]
        positions = context_positions.repeat(len(all_k))
        rotary_emb = self.layers[0].self_attn.rotary_emb
        # The operator requires a query too, so one head of the keys serves as a dummy.
        keys.copy_(rotary_emb(positions, keys[:, : self._head_dim], keys)[1])


class _MarkovBackbone(_Backbone, Qwen3DSparkModel):
    pass


class _Convolution(DFlashGroupedConv):
    def _convolve(self, hidden_states: Tensor, delta: Tensor, side: int) -> Tensor:
        """Mixes each of [rows, hidden] with the rows before it in its own block.

        vLLM's torch form shifts the whole batch and multiplies by a mask. That takes twice the
        launches, and passes a NaN from one request's block to the next request's.
        """
        groups = (self.num_groups, self.group_size)
        blocks = hidden_states.view(-1, self.block_size, *groups)
        delta = delta.unflatten(0, blocks.shape[:2])[..., None]
        # [requests, block, taps, groups, group size]
        weights = self.base_kernel[side].view(self.taps, *groups) + delta
        mixed = weights[:, :, 0] * blocks
        for tap in range(1, min(self.taps, self.block_size)):
            mixed[:, tap:].add_(weights[:, tap:, tap] * blocks[:, :-tap])
        return mixed.view_as(hidden_states)


class _ConvolvedLayer(DFlash2Qwen3DecoderLayer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # vLLM has no hook for the convolutions' class, and ours adds no state.
        self.attention_conv.__class__ = self.mlp_conv.__class__ = _Convolution


class _SelectorBackbone(_Backbone, DFlash2Qwen3Model):
    decoder_layer_cls = _ConvolvedLayer


class _Head:
    """A mixin for every block head that skips spare weights and undoes a target's rotation."""

    model: Any

    def unrotate_states_by(self, matrix: Tensor) -> None:
        """Undoes the rotation of each target layer's hidden states before `fc` combines them."""
        self.unrotate = rotation.linear_from_matrix(matrix, self.model.norm.weight)
        self.model.fc.register_forward_pre_hook(
            lambda fc, args: self.unrotate(args[0].view(-1, len(matrix))).view_as(args[0])
        )

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        kept = {name: each for name, each in weights if not name.startswith("confidence_head.")}
        if self.draft_id_to_target_id is None:  # type: ignore[attr-defined]
            kept.pop("d2t", None)  # The head drafts from the whole vocabulary.
        super().load_weights(kept.items())  # type: ignore[misc]


class DFlash(_Head, DFlashQwen3ForCausalLM):
    model_cls = _Backbone


class DFlash2(_Head, DFlash2Qwen3ForCausalLM):
    model_cls = _SelectorBackbone

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        super().load_weights(
            (name.replace("_codebook.weight", "_codebook"), each) for name, each in weights
        )


class DSpark(_Head, Qwen3DSparkForCausalLM):
    model_cls = _MarkovBackbone

    def markov_embed(self, token_ids: Tensor) -> Tensor:
        """Clamps the ids, since the target's vocabulary may have more padding than the head's."""
        return super().markov_embed(token_ids.clamp(max=self.config.vocab_size - 1))
