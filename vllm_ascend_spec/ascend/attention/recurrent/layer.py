"""The recurrent layer of Qwen3.5 and Qwen3-Next, on vLLM's weights and their splitting."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from vllm_ascend_spec.ascend.attention.recurrent.sizes import StateSizes, kept_states
from vllm_ascend_spec.ascend.attention.recurrent.state import LayerMemory, RecurrentStep
from vllm_ascend_spec.ascend.ops.operators.rms_norm import rms_norm
from vllm_ascend_spec.ascend.ops.operators.swiglu import swiglu

_STEP = "recurrent step"  # its key, beside the attention layers' metadata
_UNIT_EPSILON = 1e-6  # under the root of a query's or a key's length


def _sizes(vllm_config: Any) -> StateSizes:
    config, ranks = vllm_config.model_config.hf_text_config, vllm_config.parallel_config
    return StateSizes.of(config, ranks.tensor_parallel_size, vllm_config.num_speculative_tokens)


class GatedDeltaNet(QwenGatedDeltaNetAttention):
    def __init__(self, config: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, vllm_config, *args, **kwargs)
        self.sizes, requests = _sizes(vllm_config), vllm_config.scheduler_config.max_num_seqs
        dtype = vllm_config.model_config.dtype
        try:
            self.memory = LayerMemory(self.sizes, requests + 1, dtype)
            self.kept = LayerMemory(self.sizes, kept_states(vllm_config), dtype)  # of prefixes
        except RuntimeError as error:
            error.add_note(f"{requests} requests' states do not fit. Lower --max-num-seqs.")
            raise

    def get_kv_cache_config(self, vllm_config: Any) -> None:
        """It has no pages."""

    @cached_property
    def _constants(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The taps, the decay's rate and bias, and what turns an RMS norm into a unit length."""
        taps, size = self.conv1d.weight[:, 0].T.float().contiguous(), self.head_k_dim
        rate, bias = -self.A_log.float().exp(), self.dt_bias.float()
        return taps, rate, bias, taps.new_full((size,), size**-0.5)

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The convolution's input, the output's gate, and what gives the strength and the decay."""
        wide, narrow = self.in_proj_qkvz(x)[0], self.in_proj_ba(x)[0]
        if self.gqa_interleaved_layout:
            *parts, gate, strength, decay = self.fix_query_key_value_ordering(wide, narrow)
            return torch.cat([part.flatten(1) for part in parts], dim=1), gate, strength, decay
        mixed, gate = wide.tensor_split([self.sizes.channels], dim=1)
        return mixed, gate.unflatten(1, (self.sizes.heads, -1)), *narrow.chunk(2, dim=1)

    def forward(self, hidden_states: Tensor) -> Tensor:
        metadata, sizes = get_forward_context().attn_metadata, self.sizes
        step = metadata[_STEP] if metadata else _padding(sizes, hidden_states)  # memory profiling
        taps, rate, bias, unit = self._constants
        mixed, gate, strength, decay = self._project(hidden_states)
        mixed = self.memory.convolve(mixed, taps, step)
        mixed *= mixed.sigmoid()
        units, values = mixed.tensor_split([2 * sizes.key_heads * sizes.key_size], dim=1)
        units = units.unflatten(1, (-1, sizes.key_size)).contiguous()
        units = rms_norm(units, unit, _UNIT_EPSILON / sizes.key_size)
        units[:, : sizes.key_heads] *= sizes.key_size**-0.5
        # Spelt out: on a CPU, torch's softplus and sigmoid round the end of a tensor differently.
        decay = decay + bias
        decay = rate * (decay.clamp(min=0) + decay.abs().neg_().exp_().log1p_())
        strength = self.beta_scale / (1 + strength.float().neg().exp_())
        rows = torch.cat([units.flatten(1), values, decay, strength], dim=1)
        output = self.memory.advance(rows, step).to(gate.dtype)
        normed = rms_norm(output, self.norm.weight, self.norm.eps)
        gated = swiglu(torch.cat([gate, normed], dim=2).flatten(0, 1))
        return self.out_proj(gated.view(len(rows), -1))[0]


def _padding(sizes: StateSizes, like: Tensor) -> RecurrentStep:
    """One request that is none, and takes the memory of a prompt."""
    tokens, starts = len(like), torch.arange(2, dtype=torch.int32, device=like.device) * len(like)
    zero, nowhere = starts[:1], starts.new_full((tokens,), -1)
    return RecurrentStep(sizes, zero.clone(), zero.long(), starts, starts[1:], nowhere, [tokens])


class RecurrentModelState(DefaultModelState):
    """vLLM's hook for what a model needs beyond attention's metadata."""

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(vllm_config, *args, **kwargs)
        self._sizes = _sizes(vllm_config)
        self.settled = torch.zeros(self.max_num_reqs + 1, dtype=torch.int32, device=self.device)
        self._slots = self.settled[1:].long()  # where graphs can read them
        self._kept_settled = self.settled.new_zeros(kept_states(vllm_config))
        self._layers = [each for each in self.model.modules() if isinstance(each, GatedDeltaNet)]

    def keep(self, request: int, place: int) -> None:
        """`request` is vLLM's index, one less than its slot."""
        self._kept_settled[place].copy_(self.settled[request + 1])
        for layer in self._layers:
            layer.kept.copy_slot(place, layer.memory, request + 1)

    def restore(self, request: int, place: int) -> None:
        self.settled[request + 1].copy_(self._kept_settled[place])
        for layer in self._layers:
            layer.memory.copy_slot(request + 1, layer.kept, place)

    def preprocess_state(self, input_batch: Any, *args: Any) -> None:
        self._slots[: input_batch.num_reqs] = input_batch.idx_mapping[: input_batch.num_reqs]

    def prepare_attn(
        self, input_batch: Any, cudagraph_mode: Any, block_tables: Any, slot_mappings: Tensor,
        *args: Any, **kwargs: Any,
    ) -> dict[str, Any]:  # fmt: skip
        given = (input_batch, cudagraph_mode, block_tables, slot_mappings)
        metadata, requests = super().prepare_attn(*given, *args, **kwargs), input_batch.num_reqs
        metadata[_STEP] = RecurrentStep(
            *(self._sizes, self.settled, self._slots[:requests]),
            *(input_batch.query_start_loc[: requests + 1], input_batch.seq_lens[:requests]),
            slot_mappings[0, : input_batch.num_tokens_after_padding],
            input_batch.num_scheduled_tokens.tolist(),
        )
        return metadata
