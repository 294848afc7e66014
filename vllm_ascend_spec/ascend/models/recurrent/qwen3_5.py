"""Qwen3.5, for text only.

It is apart from qwen3_next.py because vLLM's Qwen3.5 imports torchvision, which Qwen3-Next does
not need.
"""

from vllm.model_executor.models import qwen3_5, qwen3_5_mtp
from vllm.model_executor.models.utils import WeightsMapper

from vllm_ascend_spec.ascend.models.recurrent.qwen3_next import Mtp, Recurrent
from vllm_ascend_spec.ascend.quantization.formats.base import VISION_PREFIXES

_DROP_VISION_TOWER = WeightsMapper(orig_to_new_prefix=dict.fromkeys(VISION_PREFIXES))


class Qwen3_5(Recurrent, qwen3_5.Qwen3_5ForCausalLM):
    hf_to_vllm_mapper = qwen3_5.Qwen3_5ForCausalLM.hf_to_vllm_mapper | _DROP_VISION_TOWER


class Qwen3_5Moe(Recurrent, qwen3_5.Qwen3_5MoeForCausalLM):
    hf_to_vllm_mapper = Qwen3_5.hf_to_vllm_mapper


class Qwen3_5Mtp(Mtp, qwen3_5_mtp.Qwen3_5MTP):
    pass


class Qwen3_5MoeMtp(Mtp, qwen3_5_mtp.Qwen3_5MoeMTP):
    pass
