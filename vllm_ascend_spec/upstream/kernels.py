"""Reaches into where vLLM finds its kernels, and into Triton."""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any


@contextmanager
def temporarily_replaced(replacements: Mapping[tuple[ModuleType, str], Any]) -> Iterator[None]:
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


def replace_block_tables(block_tables_class: type) -> None:
    """Their kernels take tensors of raw addresses, which no torch operator can follow."""
    from vllm.v1.worker.gpu import model_runner

    model_runner.BlockTables = block_tables_class


def uncompile_embedding_mask() -> None:
    """A split embedding calls `torch.compile` in a request, whatever the compilation mode."""
    from vllm.model_executor.layers import vocab_parallel_embedding as module

    compiled = module.get_masked_input_and_mask
    module.get_masked_input_and_mask = getattr(compiled, "__wrapped__", compiled)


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


@functools.cache
def around_interpreted_launches(around: Callable[..., None]) -> None:
    """Triton's interpreter has no hook that could make a launch look like one operator.

    `around(name, launch)` takes each launch over.
    """
    from triton.runtime.interpreter import GridExecutor

    launch = GridExecutor.__call__
    GridExecutor.__call__ = lambda self, *args, **kwargs: around(
        self.fn.__name__, functools.partial(launch, self, *args, **kwargs)
    )
