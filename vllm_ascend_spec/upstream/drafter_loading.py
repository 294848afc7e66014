"""Patches the loading of a drafter that another platform builds."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from vllm_ascend_spec.upstream.attributes import temporarily
from vllm_ascend_spec.upstream.worker import around_weight_loading


@contextmanager
def around_drafter_loading(around: Callable[..., Any]) -> Iterator[None]:
    """Does what `around_weight_loading` does, but only for the models that the block builds.

    A speculator builds its drafter and loads it in one call, with no hook between the two, and
    vLLM's heads do not report what they have loaded. The target is built outside the block, so it
    stays as its platform made it.
    """
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    with temporarily(BaseModelLoader, create_model=BaseModelLoader.create_model):
        around_weight_loading(around)
        yield
