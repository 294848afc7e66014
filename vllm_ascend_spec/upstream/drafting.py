"""Adapts single instances of a platform's speculators to the draft mixer."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from typing import TYPE_CHECKING, Any

from vllm_ascend_spec.upstream.attributes import temporarily, temporarily_replaced
from vllm_ascend_spec.upstream.worker import decorate

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.spec_decode.autoregressive.speculator import AutoRegressiveSpeculator
    from vllm.v1.worker.gpu.spec_decode.suffix.speculator import SuffixSpeculator

_MAX_PROGRAMS = 65_535  # Ascend refuses a larger grid.


def limit_draft_steps(speculator: "AutoRegressiveSpeculator", draft_steps: int) -> None:
    """Has a head make `draft_steps` forward passes, and still read steps of the full width.

    vLLM has one setting for both, and captures a head's later passes as one graph.
    """
    width, speculator.num_speculative_steps = speculator.num_speculative_steps, draft_steps
    # vllm-ascend builds attention metadata for each of these, which stand for the later passes.
    del getattr(speculator.input_buffers, "draft_seq_lens_cpus", [])[draft_steps - 1 :]

    def at_full_width(original: Callable[..., None], *args: Any) -> None:
        with temporarily(speculator, num_speculative_steps=width):
            original(*args)

    def init_cudagraph_manager(original: Callable[..., None], *args: Any) -> None:
        at_full_width(original, *args)
        manager = speculator.decode_cudagraph_manager
        config = manager.vllm_config = copy(manager.vllm_config)
        config.speculative_config = copy(config.speculative_config)
        config.speculative_config.num_speculative_tokens = draft_steps

    decorate(speculator, "_init_draft_logits", at_full_width)
    decorate(speculator, "init_cudagraph_manager", init_cudagraph_manager)


class _NoKernel:
    def __getitem__(self, grid: object) -> Callable[..., None]:
        return lambda *args, **kwargs: None


@contextmanager
def reporting_suffix_matches(speculator: "SuffixSpeculator") -> Iterator[None]:
    """Has vLLM's suffix kernels leave each slot's match length in `last_bucket`.

    They do so only for adaptive verification. That also learns acceptance rates, in a kernel that
    vllm-ascend compiles anew for each doubling of the batch, so that kernel is left out.
    """
    from vllm.v1.worker.gpu.spec_decode.suffix import speculator as module

    with (
        temporarily(speculator, enable_adaptive_verification=True),
        temporarily_replaced({(module, "_suffix_observe_kernel"): _NoKernel()}),
    ):
        yield


@contextmanager
def scanning_only(speculator: "SuffixSpeculator", requests: int, blocks: int) -> Iterator[None]:
    """Has vllm-ascend's suffix kernels scan only the first `blocks` of each history.

    They launch a program for each column of `scratch`, which is sized for `max_model_len`. A
    smaller `n_blocks` would compile the kernels anew.
    """
    speculator.scratch.zero_()
    columns = min(blocks, _MAX_PROGRAMS // requests)
    with temporarily(speculator, scratch=speculator.scratch[:, :columns]):
        yield
