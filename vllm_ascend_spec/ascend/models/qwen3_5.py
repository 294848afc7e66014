"""Qwen3.5, for text. vLLM's module imports torchvision, which Qwen3-Next does without."""

from vllm.model_executor.models import qwen3_5, qwen3_5_mtp
from vllm.model_executor.models.utils import WeightsMapper

from vllm_ascend_spec.ascend.models.qwen3_next import Mtp, Recurrent
from vllm_ascend_spec.ascend.quantization.formats.base import UNREAD

_TEXT_ALONE = WeightsMapper(orig_to_new_prefix={UNREAD: None})


class Qwen3_5(Recurrent, qwen3_5.Qwen3_5ForCausalLM):
    hf_to_vllm_mapper = qwen3_5.Qwen3_5ForCausalLM.hf_to_vllm_mapper | _TEXT_ALONE


class Qwen3_5Moe(Recurrent, qwen3_5.Qwen3_5MoeForCausalLM):
    hf_to_vllm_mapper = Qwen3_5.hf_to_vllm_mapper


class Qwen3_5Mtp(Mtp, qwen3_5_mtp.Qwen3_5MTP):
    pass


class Qwen3_5MoeMtp(Mtp, qwen3_5_mtp.Qwen3_5MoeMTP):
    pass
