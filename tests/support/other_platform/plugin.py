import os

from vllm_ascend_spec.ascend.platform import AscendPlatform

WORKER = "tests.support.other_platform.worker.OtherWorker"


class OtherPlatform(AscendPlatform):
    @classmethod
    def pre_register_and_update(cls, parser=None):
        from vllm_ascend_spec.ascend import models
        from vllm_ascend_spec.guest import hazards

        models.register_families()
        if "OTHER_PLATFORM_IS_UNKNOWN" not in os.environ:
            hazards.KNOWN_WORKERS.add(WORKER)

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config):
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = WORKER
        super().apply_config_platform_defaults(vllm_config)

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """It refuses nothing."""
