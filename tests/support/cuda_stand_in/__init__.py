"""A platform plugin that stands for CUDA, so that a guest of vLLM's own engine runs without a GPU.

The worker, runner, models, graph managers, samplers and speculators are vLLM's own classes. Only
the device is imitated: device.py lists how. It has no torch.compile, so it captures no piecewise
graph, and it has no latent attention or recurrent layer.
"""

from pathlib import Path

FOLDER = Path(__file__).parent
# Of a process in which the plugin is installed.
ENVIRONMENT = {
    "PYTHONPATH": f"{FOLDER}:{FOLDER.parents[2]}",
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "ASCEND_SPEC_REHEARSAL": "0",  # An NPU's rules do not hold here.
}
# As `worker_cls`, this is a worker that a guest knows nothing about.
UNKNOWN_WORKER = f"{__name__}.device.UnknownWorker"


def register_platform():
    return f"{__name__}.plugin.CudaStandIn"


def register_device():
    from tests.support.cuda_stand_in import device

    device.install()
