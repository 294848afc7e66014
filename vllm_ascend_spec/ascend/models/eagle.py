"""vLLM's EAGLE heads, with the parts of published checkpoints that they would drop or refuse.

speculation/methods/eagle/config.py has noted in the config which parts a checkpoint has.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.models.llama_eagle import EagleLlamaForCausalLM
from vllm.model_executor.models.llama_eagle3 import Eagle3LlamaForCausalLM
from vllm.model_executor.models.qwen3_eagle3 import Eagle3Qwen3ForCausalLM

from vllm_ascend_spec.ascend.quantization import rotation


def _add_bias(model: Any) -> None:
    sizes = (model.fc.input_size, model.fc.output_size)
    model.fc = ReplicatedLinear(*sizes, bias=True, return_bias=False)


class Eagle(EagleLlamaForCausalLM):
    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        config = vllm_config.speculative_config.draft_model_config.hf_config
        # A head's layers are numbered after the target's, and Qwen2's config lists their types.
        config.target_layer_count = vllm_config.model_config.get_total_num_hidden_layers()
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        if config.fc_bias:
            _add_bias(self.model)
        if config.has_lm_head:
            self.lm_head = ParallelLMHead(config.vocab_size, config.hidden_size)


class _Eagle3Layouts:
    model: Any
    draft_id_to_target_id: Tensor | None

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        config = vllm_config.speculative_config.draft_model_config.hf_config
        # vLLM gives attention all four biases or none, and Qwen2 has three.
        self._lacks_output_bias = config.qkv_bias and not config.attention_bias
        config.attention_bias = config.qkv_bias
        super().__init__(vllm_config=vllm_config, prefix=prefix)  # type: ignore[call-arg]
        config.attention_bias &= not self._lacks_output_bias  # the checkpoint is held to it
        if config.fc_bias and self.model.use_aux_hidden_state:
            _add_bias(self.model)
        matrix = rotation.read(vllm_config.model_config, vllm_config.quant_config)
        like = self.model.norm.weight
        self.unrotate = None if matrix is None else rotation.product_with(matrix, like)

    def combine_hidden_states(self, hidden_states: Tensor) -> Tensor:
        if self.unrotate:  # each of the target's layers by itself
            each = hidden_states.reshape(-1, self.unrotate.input_size)
            hidden_states = self.unrotate(each).view_as(hidden_states)
        return super().combine_hidden_states(hidden_states)  # type: ignore[misc]

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        given = dict(weights)
        if self.draft_id_to_target_id is None:  # it drafts from the whole vocabulary
            given.pop("d2t", None)
        for name, weight in list(given.items()):
            if self._lacks_output_bias and name.endswith("o_proj.weight"):
                given[name.replace("weight", "bias")] = weight.new_zeros(len(weight))
        super().load_weights(given.items())  # type: ignore[misc]
        if (unrotate := self.unrotate) and not any("embed_tokens" in name for name in given):
            borrowed = self.model.embed_input_ids  # it will look in the target's table
            self.model.embed_input_ids = lambda ids: unrotate(borrowed(ids))


class Eagle3(_Eagle3Layouts, Eagle3LlamaForCausalLM):
    pass


class Eagle3Qwen3(_Eagle3Layouts, Eagle3Qwen3ForCausalLM):
    pass
