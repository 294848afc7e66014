from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_ascend_spec.ascend import models
from vllm_ascend_spec.ascend.layers.linear import install_linear_methods
from vllm_ascend_spec.ascend.runner import AscendRunner
from vllm_ascend_spec.ascend.worker import AscendWorker


class OtherRunner(AscendRunner):
    """Without what our own runner does for a changing length and for our proposers."""

    take_draft_token_ids = GPUModelRunner.take_draft_token_ids
    execute_model = GPUModelRunner.execute_model

    def load_model(self, *args, **kwargs):
        models.register_families()
        GPUModelRunner.load_model(self, *args, **kwargs)
        for model in filter(None, (self.model, self.get_draft_model())):
            install_linear_methods(model)


class OtherWorker(AscendWorker):
    def _make_model_runner(self):
        return OtherRunner(self.vllm_config, self.device)
