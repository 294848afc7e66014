"""Patches a worker's runtime, its model runner and its graphs."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from typing import TYPE_CHECKING, Any

from vllm_ascend_spec.upstream.attributes import temporarily_replaced

if TYPE_CHECKING:
    import torch
    from vllm.config import ModelConfig, VllmConfig
    from vllm.v1.worker.gpu.buffer_utils import UvaBackedTensor
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner
    from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator


def redirect_torch(names: Mapping[str, Any]) -> None:
    """Replaces attributes of torch, each given by a dotted name such as "cuda.Stream".

    vLLM's runner calls `torch.cuda` and `torch.accelerator` directly for streams, graphs and
    memory.
    """
    import torch

    for name, replacement in names.items():
        *path, attribute = name.split(".")
        setattr(functools.reduce(getattr, path, torch), attribute, replacement)


def copy_instead_of_mapping_host_memory() -> None:
    """Makes vLLM's UVA buffers copy their contents to the device.

    The runner assumes that a device can read pinned host memory in place. An NPU cannot.
    """
    from vllm.v1.worker.gpu import buffer_utils

    buffer_utils.is_uva_available = lambda: False
    # vLLM warns that memory is not pinned. That holds only on the CPU back end, at no cost.
    buffer_utils.logger.addFilter(lambda record: "Pinned host memory" not in record.getMessage())


def upload_to_one_buffer(*states: "UvaBackedTensor") -> None:
    """Makes every upload of these per-request tensors go to the same device buffer.

    vLLM sends each upload to the next buffer of a pool, but a graph always reads the same one.
    Copies to one buffer are safe, since the device runs them in order with the graphs.
    """
    for state in states:
        for buffer in state.pool._uva_bufs:
            buffer._uva = state.gpu


def replace_graph_capture(capture: Callable[..., AbstractContextManager[Any]]) -> None:
    """Replaces the context manager in which vLLM captures graphs.

    vLLM's own asserts that a parallel group's communicator is CUDA's or XPU's.
    """
    from vllm.v1.worker.gpu import cudagraph_utils

    cudagraph_utils.graph_capture = capture


@contextmanager
def as_current_stream(stream: Any) -> Iterator[None]:
    """Makes `stream` the one on which vLLM captures graphs, until the block ends.

    vLLM keeps its own note of the current stream. Out of tree, that stays the first one it saw.
    """
    from vllm.utils import torch_utils

    outer = getattr(torch_utils._current_stream_tls, "value", None)
    torch_utils._current_stream_tls.value = stream
    try:
        yield
    finally:
        torch_utils._current_stream_tls.value = outer


@contextmanager
def tensor_parallel_group(group: Any) -> Iterator[None]:
    """Makes `group` the tensor-parallel group until the block ends.

    Layers find their group in a global, and vLLM has no way to swap it.
    """
    from vllm.distributed import parallel_state

    outer = parallel_state._TP
    parallel_state._TP = group
    try:
        yield
    finally:
        parallel_state._TP = outer


def decorate(instance: object, method: str, around: Callable[..., Any]) -> None:
    """Passes the calls of one object's method to `around(original, ...)`.

    A guest cannot subclass the runner or the speculator, because their platform builds them.
    """
    setattr(instance, method, functools.partial(around, getattr(instance, method)))


def add_worker_extension(worker_class: type, extension: type) -> None:
    """Mixes a second extension into a worker's class, as vLLM has done with the first.

    `--worker-extension-cls` takes one class, and a guest needs that place for its own.
    """
    if extension in worker_class.__bases__:  # An earlier engine of this process has added it.
        return
    hooks = ("init_worker_extension", "destroy_worker_extension")  # Each extension has its own.
    for name in dir(extension):
        if hasattr(worker_class, name) and not name.startswith("__") and name not in hooks:
            raise ValueError(
                f"The worker extension {extension.__name__} defines {name}, which "
                f"{worker_class.__name__} already has. Rename it."
            )
    worker_class.__bases__ += (extension,)


def choose_graph_shapes(runner: "GPUModelRunner", shapes: Callable[..., Any]) -> None:
    """Has the runner's graph managers take their decode shapes from the function `shapes`.

    vLLM's settings give a manager one grid of batch sizes for all its query lengths.
    """
    from vllm.v1.worker.gpu import cudagraph_utils

    def initialize(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with temporarily_replaced({(cudagraph_utils, "decode_cudagraph_capture_shapes"): shapes}):
            return original(*args, **kwargs)

    decorate(runner, "initialize_kv_cache", initialize)  # It builds all the graph managers.


def around_weight_loading(around: Callable[..., Any]) -> None:
    """Passes each model's `load_weights` call to `around`.

    That is called as `around(model_config, load_config, model, load_weights, tensors)`.

    No hook sees the tensors on their way from any of vLLM's loaders into any of its models.
    """
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    # A process may start several engines, so an earlier engine's wrapper is dropped.
    original = inspect.unwrap(BaseModelLoader.create_model)

    @functools.wraps(original)
    def create_model(
        self: BaseModelLoader,
        vllm_config: "VllmConfig",
        model_config: "ModelConfig",
        prefix: str = "",
    ) -> Any:
        model = original(self, vllm_config, model_config, prefix)
        if hasattr(model, "load_weights"):
            around_this_model = functools.partial(around, model_config, self.load_config, model)
            decorate(model, "load_weights", around_this_model)
        return model

    BaseModelLoader.create_model = create_model


def make_speculator_a_lone_rank(speculator: "DraftModelSpeculator") -> None:
    """Tells a speculator that there are no other data-parallel ranks.

    vLLM has the ranks synchronize in each draft step, even if the drafter is dense and so needs
    nothing from the others.
    """
    config = speculator.vllm_config = copy(speculator.vllm_config)
    parallel = config.parallel_config = copy(config.parallel_config)
    speculator.dp_size = parallel.data_parallel_size = 1
    speculator.dp_rank = parallel.data_parallel_rank = 0


def replace_layer_class(model: "torch.nn.Module", theirs: type, ours: type) -> None:
    """Makes each of a model's layers of vLLM's class an instance of our subclass of it.

    Some of vLLM's decoder layers hard-code the class of their attention, and no registry names it.
    """
    for layer in model.modules():
        if isinstance(layer, theirs):
            layer.__class__ = ours
