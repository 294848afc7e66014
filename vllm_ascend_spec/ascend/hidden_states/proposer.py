"""vLLM's speculator for `extract_hidden_states`, on operators that run on Ascend's vector cores.

The states go into a paged cache of their own, from which the connector copies a finished request's.
vLLM indexes that cache as `[blocks, :, offsets]`, which Ascend runs on its AICPU. In our layout
each layer's states are one matrix with a row for each slot, so one index does.
"""

from enum import StrEnum

import torch
from torch import Tensor, nn
from vllm.model_executor.models.extract_hidden_states import (
    CacheOnlyAttentionImpl,
    CacheOnlyAttentionLayer,
    ExtractHiddenStatesModel,
)
from vllm.v1.worker.gpu.spec_decode.extract_hidden_states import ExtractHiddenStatesSpeculator

from vllm_ascend_spec import upstream
from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.hidden_states.settings import METHOD
from vllm_ascend_spec.ascend.ops.operators.write_rows import write_rows
from vllm_ascend_spec.speculation.proposer import Proposer, Step


class Name(StrEnum):
    EXTRACT_HIDDEN_STATES = METHOD


def _by_layer(cache: Tensor) -> list[Tensor]:
    """Views a cache of [blocks, layers, block, hidden] as [slots, hidden] for each layer."""
    return [states.view(-1, states.shape[-1]) for states in cache.unbind(1)]


def _read(cache: Tensor, slots: Tensor, num_tokens: int) -> Tensor:
    """Returns [tokens, layers, hidden]."""
    return torch.stack([rows.index_select(0, slots[:num_tokens]) for rows in _by_layer(cache)], 1)


class _Writer(CacheOnlyAttentionImpl):
    def do_kv_cache_update(
        self,
        layer: CacheOnlyAttentionLayer,
        to_cache: Tensor,  # [tokens, layers, hidden]
        kv_cache: Tensor,
        slot_mapping: Tensor,  # [tokens]
    ) -> None:
        slots = slot_mapping.clamp(min=0)  # Padding has slot -1, and goes to the null block.
        for rows, states in zip(_by_layer(kv_cache), to_cache.unbind(1), strict=True):
            write_rows(rows, slots, states.contiguous())


class Extractor(Proposer, ExtractHiddenStatesSpeculator):
    """Caches each step's hidden states, and drafts nothing."""

    name = Name.EXTRACT_HIDDEN_STATES
    checks_draft_tokens = False

    def load_draft_model(
        self, target_model: nn.Module, target_attn_layer_names: set[str]
    ) -> nn.Module:
        # It has no weights, and vLLM's loader would have the target's checkpoint accounted to it.
        with self.device:
            model = ExtractHiddenStatesModel(vllm_config=self.vllm_config)
        (layer,) = model.cache_only_layers.values()
        layer.impl = _Writer(
            layer.num_heads, layer.head_size, layer.impl.kv_cache_dtype, layer.kv_cache_torch_dtype
        )
        upstream.read_hidden_states_with(_read, runtime.current().can_pin_memory)
        return model

    def dummy_run(self, step: Step) -> None:
        self.upstream_propose(step)

    def generate_token_ids(self, step: Step) -> Tensor:
        self.upstream_propose(step)  # Its draft token only repeats the last token.
        return self.no_drafts(step)
