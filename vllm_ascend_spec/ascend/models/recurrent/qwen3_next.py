"""Qwen3-Next, and the mixins that Qwen3.5 shares with it."""

from vllm.model_executor.custom_op import PluggableLayer
from vllm.model_executor.models import qwen3_next, qwen3_next_mtp

from vllm_ascend_spec.ascend.attention.recurrent.layer import GatedDeltaNet, RecurrentModelState
from vllm_ascend_spec.ascend.models.mtp_base import MtpBase

PluggableLayer.register_oot(GatedDeltaNet, name="QwenGatedDeltaNetAttention")


class Recurrent:
    """A mixin for a model whose recurrent state is kept outside vLLM's KV cache."""

    # For a hybrid model, vLLM would raise the block size until one page holds a whole state.
    is_hybrid = False

    @staticmethod
    def get_model_state_cls() -> type[RecurrentModelState]:
        return RecurrentModelState


class Mtp(MtpBase):
    """A mixin for Qwen's MTP layers, which are served for text only."""

    supports_multimodal = False


class Qwen3Next(Recurrent, qwen3_next.Qwen3NextForCausalLM):
    pass


class Qwen3NextMtp(Mtp, qwen3_next_mtp.Qwen3NextMTP):
    pass
