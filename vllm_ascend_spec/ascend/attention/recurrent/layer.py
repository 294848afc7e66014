"""The gated delta net layer of Qwen3.5 and Qwen3-Next, and the model state that drives it."""

from typing import Any

import torch
from torch import Tensor
from transformers import PretrainedConfig
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from vllm_ascend_spec.ascend.attention.recurrent.gating import (
    GateWeights,
    gate_output,
    prepare_rows,
)
from vllm_ascend_spec.ascend.attention.recurrent.sizes import StateSizes, num_cached_states
from vllm_ascend_spec.ascend.attention.recurrent.state import LayerState, RecurrentStep
from vllm_ascend_spec.ascend.layers.packing import in_place_of

_STEP_KEY = "recurrent step"  # the key of the `RecurrentStep` in the attention metadata


def _sizes(vllm_config: VllmConfig) -> StateSizes:
    return StateSizes.of(
        vllm_config.model_config.hf_text_config,
        vllm_config.parallel_config.tensor_parallel_size,
        vllm_config.num_speculative_tokens,
    )


class GatedDeltaNet(QwenGatedDeltaNetAttention):
    """vLLM's layer, with its weights and their sharding, but with our state and forward pass."""

    _gate_weights: Any = None  # the `GateWeights`, once the layer is loaded

    def __init__(
        self, config: PretrainedConfig, vllm_config: VllmConfig, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(config, vllm_config, *args, **kwargs)
        self.sizes = _sizes(vllm_config)
        requests = vllm_config.scheduler_config.max_num_seqs
        dtype = vllm_config.model_config.dtype
        try:
            self.memory = LayerState(self.sizes, requests + 1, dtype)  # slot 0 is for padding
            # These hold the states of cached prefixes.
            self.kept = LayerState(self.sizes, num_cached_states(vllm_config), dtype)
        except RuntimeError as error:
            error.add_note(f"{requests} requests' states do not fit. Lower --max-num-seqs.")
            raise

    def get_kv_cache_config(self, vllm_config: VllmConfig) -> None:
        """Returns None, because the layer keeps nothing in vLLM's paged cache."""

    def process_weights_after_loading(self) -> None:
        if self.conv1d.weight.is_meta or self.A_log.is_meta:  # A reload has not reached them.
            return
        old = self._gate_weights
        taps = self.conv1d.weight[:, 0].T.float().contiguous()
        l2_weight = taps.new_full((self.head_k_dim,), self.head_k_dim**-0.5)
        self._gate_weights = GateWeights(
            taps=in_place_of(old and old.taps, taps),
            decay_rate=in_place_of(old and old.decay_rate, -self.A_log.float().exp()),
            decay_bias=in_place_of(old and old.decay_bias, self.dt_bias.float()),
            l2_weight=in_place_of(old and old.l2_weight, l2_weight),
            max_strength=self.beta_scale,
        )

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Returns the convolution's input, the output gate, and the raw strength and decay.

        In vLLM's names these are qkv, z, b and a.
        """
        qkvz, ba = self.in_proj_qkvz(x)[0], self.in_proj_ba(x)[0]
        if self.gqa_interleaved_layout:
            *parts, gate, strength, decay = self.fix_query_key_value_ordering(qkvz, ba)
            return torch.cat([part.flatten(1) for part in parts], dim=1), gate, strength, decay
        mixed, gate = qkvz.tensor_split([self.sizes.channels], dim=1)
        return mixed, gate.unflatten(1, (self.sizes.heads, -1)), *ba.chunk(2, dim=1)

    def forward(self, hidden_states: Tensor) -> Tensor:
        metadata = get_forward_context().attn_metadata
        # There is no metadata during memory profiling.
        step = metadata[_STEP_KEY] if metadata else _profiling_step(self.sizes, hidden_states)
        mixed, gate, strength, decay = self._project(hidden_states)
        rows = prepare_rows(mixed, strength, decay, self._gate_weights, self.memory, step)
        output = self.memory.advance(rows, step)
        return self.out_proj(gate_output(output, gate, self.norm.weight, self.norm.eps))[0]


def _profiling_step(sizes: StateSizes, like: Tensor) -> RecurrentStep:
    """Returns a step of one padding request, which takes as much memory as a prompt would."""
    tokens = len(like)
    starts = torch.arange(2, dtype=torch.int32, device=like.device) * tokens
    zero = starts[:1]
    kv_slots = starts.new_full((tokens,), -1)
    return RecurrentStep(
        sizes=sizes,
        settled=zero.clone(),
        request_indices=zero.long(),
        starts=starts,
        ends=starts[1:],
        kv_slots=kv_slots,
        most_rows=[tokens],
    )


class RecurrentModelState(DefaultModelState):
    """Adds a `RecurrentStep` to each step's attention metadata, and caches prefixes' states."""

    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        super().__init__(vllm_config, *args, **kwargs)
        self._sizes = _sizes(vllm_config)
        # [slots]; the number of tokens that each slot's stored states include.
        self.settled = torch.zeros(self.max_num_reqs + 1, dtype=torch.int32, device=self.device)
        # [max requests]; the step's `idx_mapping`, at a fixed address that graphs can read.
        self._request_indices = self.settled[1:].long()
        self._kept_settled = self.settled.new_zeros(num_cached_states(vllm_config))
        self._layers = [each for each in self.model.modules() if isinstance(each, GatedDeltaNet)]

    def keep(self, request: int, place: int) -> None:
        """Copies a request's states to `place` in the cache of prefixes.

        `request` is vLLM's index of the request, which is its slot minus 1.
        """
        self._kept_settled[place].copy_(self.settled[request + 1])
        for layer in self._layers:
            layer.kept.copy_slot(place, layer.memory, request + 1)

    def restore(self, request: int, place: int) -> None:
        """Copies the states at `place` in the cache of prefixes to a request's slot."""
        self.settled[request + 1].copy_(self._kept_settled[place])
        for layer in self._layers:
            layer.memory.copy_slot(request + 1, layer.kept, place)

    def preprocess_state(self, input_batch: InputBatch, *args: Any) -> None:
        self._request_indices[: input_batch.num_reqs] = input_batch.idx_mapping[
            : input_batch.num_reqs
        ]

    def prepare_attn(
        self,
        input_batch: InputBatch,
        cudagraph_mode: CUDAGraphMode,
        block_tables: tuple[Tensor, ...],
        slot_mappings: Tensor,  # [KV cache groups, tokens]
        *args: Any,
        **kwargs: Any,
    ) -> dict[str, Any]:
        metadata = super().prepare_attn(
            input_batch, cudagraph_mode, block_tables, slot_mappings, *args, **kwargs
        )
        requests = input_batch.num_reqs
        metadata[_STEP_KEY] = RecurrentStep(
            sizes=self._sizes,
            settled=self.settled,
            request_indices=self._request_indices[:requests],
            starts=input_batch.query_start_loc[: requests + 1],
            ends=input_batch.seq_lens[:requests],
            kv_slots=slot_mappings[0, : input_batch.num_tokens_after_padding],
            most_rows=input_batch.num_scheduled_tokens.tolist(),
        )
        return metadata
