"""DeepSeek-V3's architecture and its MTP layer, which GLM-4.7-Flash, GLM-5 and Kimi have too."""

from copy import copy
from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.custom_op import PluggableLayer
from vllm.model_executor.layers.fused_moe import GateLinear
from vllm.model_executor.models.deepseek_mtp import DeepSeekMTP
from vllm.model_executor.models.deepseek_v2 import DeepseekV2DecoderLayer, DeepseekV3ForCausalLM
from vllm.model_executor.models.utils import WeightsMapper

from vllm_ascend_spec import upstream
from vllm_ascend_spec.ascend.attention.latent.indexer import Indexer
from vllm_ascend_spec.ascend.attention.latent.layer import LatentAttentionLayer
from vllm_ascend_spec.ascend.models.mtp import InTarget
from vllm_ascend_spec.ascend.quantization.formats.base import TEXT_PREFIX, VISION_PREFIXES

PluggableLayer.register_oot(LatentAttentionLayer, name="MultiHeadLatentAttentionWrapper")


class _OnAscend:
    """A mixin that builds vLLM's model with our indexer, and then adjusts its layers."""

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        with upstream.indexers_built_as(Indexer):
            super().__init__(vllm_config=vllm_config, prefix=prefix)  # type: ignore[call-arg]
        for layer in self.modules():  # type: ignore[attr-defined]
            if isinstance(layer, GateLinear):
                # The models route in float32. Off CUDA, vLLM would round the logits to 16 bits.
                layer.weight.data = layer.weight.data.float()
            elif isinstance(layer, DeepseekV2DecoderLayer):
                # vLLM 0.35.0 infers from the number of rows whether the hidden states are sharded,
                # which fails for a single token. So only the MoE block stays sequence parallel.
                layer.use_sequence_parallel_moe = False
                layer.self_attn.o_proj.reduce_results = True


class Latent(_OnAscend, DeepseekV3ForCausalLM):
    # Auxiliary hidden state 0 is the embeddings. vLLM's class would add a residual of None to it.
    _head_reads_embeddings = False

    def set_aux_hidden_state_layers(self, layers: tuple[int, ...]) -> None:
        self._head_reads_embeddings = 0 in layers
        super().set_aux_hidden_state_layers(tuple(layer for layer in layers if layer != 0))

    def forward(self, input_ids: Tensor, positions: Tensor, **others: Any) -> Any:
        output = super().forward(input_ids, positions, **others)
        if not self._head_reads_embeddings:
            return output
        states, later = output if isinstance(output, tuple) else (output, [])
        return states, [self.embed_input_ids(input_ids), *later]


class KimiText(Latent):
    """The language model of Kimi-K2.5, without its vision tower."""

    hf_to_vllm_mapper = WeightsMapper(
        orig_to_new_prefix={TEXT_PREFIX: "", **dict.fromkeys(VISION_PREFIXES)}
    )

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        vllm_config = copy(vllm_config)
        vllm_config.model_config = copy(vllm_config.model_config)
        vllm_config.model_config.hf_config = vllm_config.model_config.hf_text_config
        super().__init__(vllm_config=vllm_config, prefix=prefix)

    def load_weights(self, weights: Any) -> set[str]:
        return super().load_weights(self.hf_to_vllm_mapper.apply(weights))


class LatentMtp(InTarget, _OnAscend, DeepSeekMTP):
    @property
    def layer(self) -> Any:
        return next(iter(self.model.layers.values()))
