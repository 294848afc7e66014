"""What all of our MTP drafters share.

It is apart from mtp.py so that Qwen3-Next need not import vLLM's GLM and MiMo models.
"""

from copy import copy

from vllm.config import VllmConfig
from vllm.model_executor.models.utils import get_draft_quant_config


class MtpBase:
    """A mixin that builds one of vLLM's MTP models with the drafter's own quantization.

    vLLM would use the target's, even when the MTP layer comes from another checkpoint.
    """

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        vllm_config = copy(vllm_config)
        vllm_config.quant_config = get_draft_quant_config(vllm_config)
        super().__init__(vllm_config=vllm_config, prefix=prefix)  # type: ignore[call-arg]
