"""Patches where vLLM finds its kernels, and Triton itself."""

import functools
import sys
from collections.abc import Callable
from contextlib import nullcontext
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from vllm_ascend_spec.upstream.attributes import temporarily


def allow_lookup_speculators_without_triton() -> None:
    """Lets vLLM's n-gram and suffix speculators run where Triton is missing.

    They demand Triton, and one of its helpers, even when their kernels have been replaced.
    """
    from vllm.triton_utils import HAS_TRITON, triton
    from vllm.utils.math_utils import next_power_of_2
    from vllm.v1.worker.gpu.spec_decode.ngram import speculator as ngram
    from vllm.v1.worker.gpu.spec_decode.suffix import speculator as suffix

    if not HAS_TRITON:
        ngram.HAS_TRITON = suffix.HAS_TRITON = True
        triton.next_power_of_2 = next_power_of_2  # Here `triton` is vLLM's placeholder.


def replace_block_tables(block_tables_class: type) -> None:
    """Has the model runner build this class in place of `BlockTables`.

    Replacing the kernels of vLLM's class would not do: they take tensors of raw addresses, which no
    torch operator can follow.
    """
    from vllm.v1.worker.gpu import model_runner

    model_runner.BlockTables = block_tables_class


def uncompile_embedding_mask() -> None:
    """Removes `torch.compile` from the function that masks a tensor-parallel embedding's input.

    vLLM would compile it during a request, whatever the compilation mode.
    """
    from vllm.model_executor.layers import vocab_parallel_embedding as module

    compiled = module.get_masked_input_and_mask
    module.get_masked_input_and_mask = getattr(compiled, "__wrapped__", compiled)


def complete_triton_ascend() -> None:
    """Adds stubs for the parts of Triton that vLLM imports and Triton-Ascend lacks.

    vLLM imports these newer parts whenever it finds Triton. Our models use none of them.
    """
    spec = find_spec("triton")
    if spec is None or spec.origin is None or (Path(spec.origin).parent / "experimental").exists():
        return
    try:
        from triton.language import core
    except Exception:  # vLLM then finds no Triton, and the trial of the kernels reports that.
        return

    core._aggregate = lambda cls: cls
    for name in ("experimental", "experimental.gluon", "experimental.gluon.language"):
        module = sys.modules.setdefault(f"triton.{name}", ModuleType(f"triton.{name}"))
        parent, _, child = module.__name__.rpartition(".")
        setattr(sys.modules[parent], child, module)


def import_linear_attention_without_devices() -> None:
    """Imports vLLM's kernels for linear attention, with Triton's driver hidden from them.

    As they are imported they ask the driver about every visible device, and on Ascend each answer
    opens that device. vLLM's recurrent layers import them, though we launch none.
    """
    from vllm.triton_utils import HAS_TRITON, triton

    with temporarily(triton.runtime, driver=None) if HAS_TRITON else nullcontext():
        import_module("vllm.third_party.flash_linear_attention.ops")


@functools.cache
def around_interpreted_launches(around: Callable[..., None]) -> None:
    """Passes each kernel launch of Triton's interpreter to `around(name, launch)`.

    The interpreter has no hook that could make a launch look like one operator.
    """
    from triton.runtime.interpreter import GridExecutor

    launch = GridExecutor.__call__
    GridExecutor.__call__ = lambda self, *args, **kwargs: around(
        self.fn.__name__, functools.partial(launch, self, *args, **kwargs)
    )
