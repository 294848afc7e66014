"""Patches the KV connector that saves hidden states."""

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

from vllm_ascend_spec.upstream.attributes import temporarily

if TYPE_CHECKING:
    from torch import Tensor


@cache
def read_hidden_states_with(
    read: Callable[["Tensor", "Tensor", int], "Tensor"], can_pin_memory: bool
) -> None:
    """Has `ExampleHiddenStatesConnector` call `read(cache, slots, num_tokens)`.

    Its own indexing runs on Ascend's AICPU, and it pins host memory without asking whether the
    platform can. Both happen in the middle of one long method, which a subclass would have to copy.
    """
    import torch
    from vllm.distributed.kv_transfer.kv_connector.v1 import example_hidden_states_connector

    example_hidden_states_connector.extract_from_kv_cache = read
    if can_pin_memory:
        return
    connector = example_hidden_states_connector.ExampleHiddenStatesConnector
    submit, empty_like = connector._submit_async_write, torch.empty_like

    def unpinned(like: "Tensor", pin_memory: bool = False, **options: Any) -> "Tensor":
        return empty_like(like, **options)

    def submit_unpinned(*args: Any) -> None:
        with temporarily(torch, empty_like=unpinned):
            submit(*args)

    connector._submit_async_write = submit_unpinned
