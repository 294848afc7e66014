"""Qwen3-Next, with its recurrent state outside vLLM's cache, and what Qwen3.5 has of it."""

from copy import copy
from typing import Any

from vllm.model_executor.custom_op import PluggableLayer
from vllm.model_executor.models import qwen3_next, qwen3_next_mtp
from vllm.model_executor.models.utils import get_draft_quant_config

from vllm_ascend_spec.ascend.attention.recurrent.layer import GatedDeltaNet, RecurrentModelState

PluggableLayer.register_oot(GatedDeltaNet, name="QwenGatedDeltaNetAttention")


class Recurrent:
    is_hybrid = False  # or vLLM would raise the block size until a page holds a state

    @staticmethod
    def get_model_state_cls() -> type[RecurrentModelState]:
        return RecurrentModelState


class Mtp:
    supports_multimodal = False

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        # vLLM would take the target's quantization, though the layer be in another checkpoint.
        vllm_config = copy(vllm_config)
        vllm_config.quant_config = get_draft_quant_config(vllm_config)
        super().__init__(vllm_config=vllm_config, prefix=prefix)  # type: ignore[call-arg]


class Qwen3Next(Recurrent, qwen3_next.Qwen3NextForCausalLM):
    pass


class Qwen3NextMtp(Mtp, qwen3_next_mtp.Qwen3NextMTP):
    pass
