"""Collects the fallbacks of every file in this package, and registers them with vLLM."""

import warnings
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

from vllm.triton_utils.dispatcher import register_kernels

from vllm_ascend_spec import upstream
from vllm_ascend_spec.ascend.ops import choice
from vllm_ascend_spec.ascend.ops.choice import Kernels
from vllm_ascend_spec.ascend.ops.fallbacks.block_tables import TensorBlockTables
from vllm_ascend_spec.ascend.ops.fallbacks.fallback import FALLBACKS, JOINT_SAMPLES, RUNNER
from vllm_ascend_spec.ascend.ops.fallbacks.logits import apply_top_k_top_p

__all__ = ["FALLBACKS", "JOINT_SAMPLES", "register"]

# Importing a file adds its fallbacks to FALLBACKS.
for _family in iter_modules([str(Path(__file__).parent)]):
    import_module(f"{__package__}.{_family.name}")


def register(kernels: Kernels) -> None:
    """Replaces vLLM's kernels for the rest of the process's life."""
    if kernels is Kernels.REFERENCE:
        chosen = [apply_top_k_top_p]  # vLLM's kernel fails in Triton's interpreter
    else:
        bodies = (
            each.under(Kernels.TORCH if choice.has_failed(each.title) else kernels)
            for each in FALLBACKS.values()
        )
        chosen = [body for body in bodies if body]
        upstream.allow_lookup_speculators_without_triton()
        upstream.replace_block_tables(TensorBlockTables)
    # vLLM searches every loaded module for references to each kernel, which makes deprecated
    # objects warn.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        register_kernels({RUNNER + each.name: each for each in chosen})
