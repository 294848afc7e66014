"""The only module that reaches past vLLM's extension points.

Each function says why it must. tests/test_upstream.py fails when a reason stops holding.
vLLM is imported late, because some of this runs while vLLM is still choosing its platform.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

_REPORT_PREFIX = "ascend_spec:"


def wrap_engine_args(create: Callable[..., Any], finish: Callable[[Any, Any], None]) -> None:
    """No hook sees the speculative settings, or the resolved configuration, on every platform.

    `create(engine_args, original, target_model_config, target_parallel_config)` takes over the
    first, and `finish(engine_args, vllm_config)` gets the second.
    """
    from vllm.engine.arg_utils import EngineArgs

    speculative, engine = EngineArgs.create_speculative_config, EngineArgs.create_engine_config

    @functools.wraps(speculative)
    def create_speculative_config(
        self: Any, target_model_config: Any, target_parallel_config: Any
    ) -> Any:
        return create(self, speculative, target_model_config, target_parallel_config)

    @functools.wraps(engine)
    def create_engine_config(self: Any, *args: Any, **kwargs: Any) -> Any:
        config = engine(self, *args, **kwargs)
        finish(self, config)
        return config

    EngineArgs.create_speculative_config = create_speculative_config
    EngineArgs.create_engine_config = create_engine_config


def wrap_decode_query_lens(widen: Callable[[Any, int, dict[int, int]], dict[int, int]]) -> None:
    """vLLM gives each size of batch graphs for one draft length only."""
    from vllm.config import VllmConfig

    original = VllmConfig.get_decode_cudagraph_query_lens

    @functools.wraps(original)
    def wrapper(self: Any, decode_query_len: int) -> dict[int, int]:
        return widen(self, decode_query_len, original(self, decode_query_len))

    VllmConfig.get_decode_cudagraph_query_lens = wrapper


def decorate(instance: Any, method: str, around: Callable[..., Any]) -> None:
    """A guest cannot subclass the runner or the speculator: their platform builds them.

    `around(original, ...)` takes the method's calls, for this one object.
    """
    setattr(instance, method, functools.partial(around, getattr(instance, method)))


def choose_graph_shapes(runner: Any, shapes: Callable[..., Any]) -> None:
    """A graph manager takes one grid of batch sizes for all its lengths."""
    from vllm.v1.worker.gpu import cudagraph_utils

    def initialize(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with standing_in({(cudagraph_utils, "decode_cudagraph_capture_shapes"): shapes}):
            return original(*args, **kwargs)

    decorate(runner, "initialize_kv_cache", initialize)  # which builds all the managers


def replace_builtin_methods(config_classes: Mapping[str, str]) -> None:
    """`register_speculative_method` refuses the built-in names that users already type."""
    from vllm.v1.worker.gpu.spec_decode import speculator_config

    speculator_config._CONFIG_BY_METHOD.update(config_classes)


@contextmanager
def tensor_parallel_group(group: Any) -> Iterator[None]:
    """Layers find their tensor-parallel group in a global, and vLLM has no way to swap it."""
    from vllm.distributed import parallel_state

    outer, parallel_state._TP = parallel_state._TP, group
    try:
        yield
    finally:
        parallel_state._TP = outer


@contextmanager
def standing_in(replacements: Mapping[tuple[ModuleType, str], Any]) -> Iterator[None]:
    """`register_kernels` cannot be undone, and a comparison needs the original afterwards."""
    originals = {place: getattr(*place) for place in replacements}
    try:
        for place, replacement in replacements.items():
            setattr(*place, replacement)
        yield
    finally:
        for place, original in originals.items():
            setattr(*place, original)


def allow_lookup_speculators_without_triton() -> None:
    """They demand Triton, and one of its helpers, even when their kernels have been replaced."""
    from vllm.triton_utils import HAS_TRITON, triton
    from vllm.utils.math_utils import next_power_of_2
    from vllm.v1.worker.gpu.spec_decode.ngram import speculator as ngram
    from vllm.v1.worker.gpu.spec_decode.suffix import speculator as suffix

    if not HAS_TRITON:
        ngram.HAS_TRITON = suffix.HAS_TRITON = True
        triton.next_power_of_2 = next_power_of_2  # on vLLM's placeholder


def redirect_torch(names: Mapping[str, Any]) -> None:
    """The runner calls `torch.cuda` and `torch.accelerator` for streams, graphs and memory."""
    import torch

    for name, replacement in names.items():
        *path, attribute = name.split(".")
        setattr(functools.reduce(getattr, path, torch), attribute, replacement)


def copy_instead_of_mapping_host_memory(buffer_class: type) -> None:
    """The runner takes pinned memory for memory that the device reads in place. Ascend's is not."""
    from vllm.v1.worker.gpu import buffer_utils

    buffer_utils.is_uva_available = lambda: False
    buffer_utils.NonUvaBuffer = buffer_class


def replace_block_tables(block_tables_class: type) -> None:
    """Their kernels take tensors of raw addresses, which no torch operator can follow."""
    from vllm.v1.worker.gpu import model_runner

    model_runner.BlockTables = block_tables_class


def replace_graph_capture(capture: Callable[..., AbstractContextManager[Any]]) -> None:
    """vLLM's capture context asserts that a parallel group's communicator is CUDA's or XPU's."""
    from vllm.v1.worker.gpu import cudagraph_utils

    cudagraph_utils.graph_capture = capture


def uncompile_embedding_mask() -> None:
    """A split embedding calls `torch.compile` in a request, whatever the compilation mode."""
    from vllm.model_executor.layers import vocab_parallel_embedding as module

    compiled = module.get_masked_input_and_mask
    module.get_masked_input_and_mask = getattr(compiled, "__wrapped__", compiled)


def allow_mixed_pages_in_one_group() -> None:
    """vLLM refuses K and V apart when a drafter's pages have another size than the target's.

    That guards pages that several groups share. In one group, each layer has its own memory.
    """
    from vllm.v1.core import kv_cache_planning as module

    validate = module.validate_kv_cache_layout
    module.validate_kv_cache_layout = lambda layout, groups: (
        validate(layout, groups) if len(groups) > 1 else None
    )


def complete_triton_ascend() -> None:
    """vLLM imports parts of Triton that are newer than Triton-Ascend. Our models use none."""
    spec = find_spec("triton")
    if spec is None or spec.origin is None or (Path(spec.origin).parent / "experimental").exists():
        return
    try:
        from triton.language import core
    except Exception:  # vLLM then finds no Triton, and the trial of kernels says so
        return

    core._aggregate = lambda cls: cls
    for name in ("experimental", "experimental.gluon", "experimental.gluon.language"):
        module = sys.modules.setdefault(f"triton.{name}", ModuleType(f"triton.{name}"))
        parent, _, child = module.__name__.rpartition(".")
        setattr(sys.modules[parent], child, module)


def attach_report(scheduler_stats: Any, report: Mapping[str, int]) -> None:
    """The engine's statistics have no field for a plugin, so ours ride in a table of counts."""
    scheduler_stats.waiting_lora_adapters.update(
        {_REPORT_PREFIX + name: value for name, value in report.items()}
    )


def detach_report(scheduler_stats: Any) -> dict[str, int]:
    table = scheduler_stats.waiting_lora_adapters
    ours = [name for name in table if name.startswith(_REPORT_PREFIX)]
    return {name.removeprefix(_REPORT_PREFIX): table.pop(name) for name in ours}
