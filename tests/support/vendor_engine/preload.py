"""What the fork server imports. Only its children load our plugin, since some leave it out."""

import gc
from importlib import import_module

from vllm.model_executor.models import registry
from vllm.platforms import current_platform

current_platform.pre_register_and_update()
for _name in (
    "vllm.entrypoints.llm",
    "vllm.v1.engine.core",
    "vllm.v1.engine.async_llm",
    "vllm_ascend.worker.worker",
    "vllm_ascend.patch.worker",
    "vllm_ascend.ops",
    "vllm_ascend.worker.v2.model_runner",
    "vllm_ascend.triton_kernel_overrides",
    "tests.support.vendor_engine.operators",
    "tests.support.inside",
):
    import_module(_name)

# A new process would import all this again, only to say what a model's class supports.
registry._run_in_subprocess = lambda inspect: inspect()
gc.freeze()
