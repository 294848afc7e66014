"""vLLM's EAGLE heads, extended to load the parts of published checkpoints that it drops or refuses.

speculation/methods/eagle/config.py has noted in the config which parts a checkpoint has.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.models.llama_eagle import EagleLlamaForCausalLM
from vllm.model_executor.models.llama_eagle3 import Eagle3LlamaForCausalLM
from vllm.model_executor.models.qwen3_eagle3 import Eagle3Qwen3ForCausalLM

from vllm_ascend_spec import upstream
from vllm_ascend_spec.ascend.quantization import rotation


def _add_fc_bias(model: Any) -> None:
    model.fc = ReplicatedLinear(
        model.fc.input_size, model.fc.output_size, bias=True, return_bias=False
    )


class Eagle(EagleLlamaForCausalLM):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        config = vllm_config.speculative_config.draft_model_config.hf_config
        # vLLM numbers a head's layers after the target's. It needs this offset to look a layer up
        # in a config that lists the layers' types, as Qwen2's does.
        config.target_layer_count = vllm_config.model_config.get_total_num_hidden_layers()
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        if config.fc_bias:
            _add_fc_bias(self.model)
        if config.has_lm_head:
            self.lm_head = ParallelLMHead(config.vocab_size, config.hidden_size)


class _Eagle3Mixin:
    """A mixin for EAGLE-3 heads that adds optional biases and undoes a target's rotation."""

    model: Any
    draft_id_to_target_id: Tensor | None

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        config = vllm_config.speculative_config.draft_model_config.hf_config
        # vLLM gives attention all four biases or none, but Qwen2 has none on o_proj. So the layer
        # is built with four, and `load_weights` supplies zeros for that one.
        self._lacks_output_bias = config.qkv_bias and not config.attention_bias
        config.attention_bias = config.qkv_bias
        super().__init__(vllm_config=vllm_config, prefix=prefix)  # type: ignore[call-arg]
        # The checkpoint is accounted for against this config, so it must be true to the files.
        config.attention_bias &= not self._lacks_output_bias
        if config.fc_bias and self.model.use_aux_hidden_state:
            _add_fc_bias(self.model)
        matrix = rotation.read(vllm_config.model_config, vllm_config.quant_config)
        like = self.model.norm.weight
        self.unrotate = None if matrix is None else rotation.linear_from_matrix(matrix, like)

    def combine_hidden_states(self, hidden_states: Tensor) -> Tensor:
        if self.unrotate:
            # [tokens, layers * hidden] -> [tokens * layers, hidden], to unrotate each layer.
            per_layer = hidden_states.reshape(-1, self.unrotate.input_size)
            hidden_states = self.unrotate(per_layer).view_as(hidden_states)
        return super().combine_hidden_states(hidden_states)  # type: ignore[misc]

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        by_name = dict(weights)
        if self.draft_id_to_target_id is None:  # The head drafts from the whole vocabulary.
            by_name.pop("d2t", None)
        for name, weight in list(by_name.items()):
            if self._lacks_output_bias and name.endswith("o_proj.weight"):
                by_name[name.replace("weight", "bias")] = weight.new_zeros(len(weight))
        super().load_weights(by_name.items())  # type: ignore[misc]
        if (unrotate := self.unrotate) and not any("embed_tokens" in name for name in by_name):
            # The head will share the target's embedding, which is rotated too.
            upstream.decorate(
                self.model, "embed_input_ids", lambda embed, ids: unrotate(embed(ids))
            )


class Eagle3(_Eagle3Mixin, Eagle3LlamaForCausalLM):
    pass


class Eagle3Qwen3(_Eagle3Mixin, Eagle3Qwen3ForCausalLM):
    pass
