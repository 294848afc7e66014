"""A worker for data-parallel ranks that meet in every pass, as those of a model with experts do."""

from vllm.distributed import get_ep_group
from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager

from vllm_ascend_spec.engine.worker import AscendWorker


class Worker(AscendWorker):
    def _make_model_runner(self):
        group = get_ep_group()  # the runner asks for its manager, which a dense model never uses
        group.device_communicator.all2all_manager = AgRsAll2AllManager(group.cpu_group)
        return super()._make_model_runner()


class WorkerThatIdlesWithoutItsDrafter(Worker):
    def execute_dummy_batch(self):
        self.model_runner.speculator.dummy_run = lambda step: None
        super().execute_dummy_batch()
