"""Reaches into a worker's runtime, its runner and its graphs."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from typing import Any

from vllm_ascend_spec.upstream.kernels import temporarily_replaced


def redirect_torch(names: Mapping[str, Any]) -> None:
    """The runner calls `torch.cuda` and `torch.accelerator` for streams, graphs and memory."""
    import torch

    for name, replacement in names.items():
        *path, attribute = name.split(".")
        setattr(functools.reduce(getattr, path, torch), attribute, replacement)


def copy_instead_of_mapping_host_memory() -> None:
    """The runner takes pinned memory for memory that the device reads in place. Ascend's is not."""
    from vllm.v1.worker.gpu import buffer_utils

    buffer_utils.is_uva_available = lambda: False
    # Only the host cannot pin, and there it costs nothing.
    buffer_utils.logger.addFilter(lambda record: "Pinned host memory" not in record.getMessage())


def keep_in_place(*states: Any) -> None:
    """Each upload of a request's settings goes to the next buffer of a pool, and a graph reads one.

    Copies to one buffer are safe, since the device does them in order with the graphs.
    """
    for state in states:
        for buffer in state.pool._uva_bufs:
            buffer._uva = state.gpu


def replace_graph_capture(capture: Callable[..., AbstractContextManager[Any]]) -> None:
    """vLLM's capture context asserts that a parallel group's communicator is CUDA's or XPU's."""
    from vllm.v1.worker.gpu import cudagraph_utils

    cudagraph_utils.graph_capture = capture


@contextmanager
def tensor_parallel_group(group: Any) -> Iterator[None]:
    """Layers find their tensor-parallel group in a global, and vLLM has no way to swap it."""
    from vllm.distributed import parallel_state

    outer, parallel_state._TP = parallel_state._TP, group
    try:
        yield
    finally:
        parallel_state._TP = outer


def decorate(instance: Any, method: str, around: Callable[..., Any]) -> None:
    """A guest cannot subclass the runner or the speculator: their platform builds them.

    `around(original, ...)` takes the method's calls, for this one object.
    """
    setattr(instance, method, functools.partial(around, getattr(instance, method)))


def choose_graph_shapes(runner: Any, shapes: Callable[..., Any]) -> None:
    """A graph manager takes one grid of batch sizes for all its lengths."""
    from vllm.v1.worker.gpu import cudagraph_utils

    def initialize(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with temporarily_replaced({(cudagraph_utils, "decode_cudagraph_capture_shapes"): shapes}):
            return original(*args, **kwargs)

    decorate(runner, "initialize_kv_cache", initialize)  # which builds all the managers


def around_weight_loading(around: Callable[..., Any]) -> None:
    """No hook sees the tensors on their way from any of vLLM's loaders into any of its models.

    `around(model_config, load_config, model, load_weights, tensors)` takes that call over.
    """
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    original = inspect.unwrap(BaseModelLoader.create_model)  # a process may start several engines

    @functools.wraps(original)
    def create_model(self: Any, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        model = original(self, vllm_config, model_config, prefix)
        if hasattr(model, "load_weights"):
            own = functools.partial(around, model_config, self.load_config, model)
            decorate(model, "load_weights", own)
        return model

    BaseModelLoader.create_model = create_model


@contextmanager
def temporarily(instance: object, **fields: object) -> Iterator[None]:
    """Gives fields of vLLM's other values, around a call of vLLM's that has no argument for them.

    A field that vLLM has renamed raises AttributeError here, rather than being set to no effect.
    """
    originals = {name: getattr(instance, name) for name in fields}
    try:
        for name, value in fields.items():
            setattr(instance, name, value)
        yield
    finally:
        for name, value in originals.items():
            setattr(instance, name, value)


def make_speculator_a_lone_rank(speculator: Any) -> None:
    """Tells a speculator that there are no other data-parallel ranks. vLLM has them meet in each
    of a drafter's passes, even if the drafter is dense and so needs nothing from them."""
    config = speculator.vllm_config = copy(speculator.vllm_config)
    parallel = config.parallel_config = copy(config.parallel_config)
    speculator.dp_size = parallel.data_parallel_size = 1
    speculator.dp_rank = parallel.data_parallel_rank = 0
