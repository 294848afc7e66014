"""Patches the graphs of vllm-ascend's latent attention (MLA)."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from vllm_ascend_spec.upstream.worker import decorate

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner


def give_mla_graphs_their_own_rows(runner: "GPUModelRunner") -> None:
    """Tells each MLA call in the target's graphs how many rows a request has in that graph.

    Before a replay, a call's parameter provider says where each request's queries end. vllm-ascend
    builds every provider with the ceiling's rows, so in a shorter graph a request would attend to
    its neighbour's keys. Under a method without a head it gives no rows at all, and then lists a KV
    length for each token. A drafter's providers read the step, and need nothing.
    """

    def capture_model(original: Callable[..., int], *args: Any, **kwargs: Any) -> int:
        size = original(*args, **kwargs)
        for shape, graph in runner.cudagraph_manager.graphs.items():
            for task in graph.tasks:
                if hasattr(task.provider, "eagle_spec_multiple"):
                    rows = shape.uniform_token_count  # MLA has full graphs only for even batches.
                    task.provider = replace(task.provider, eagle_spec_multiple=rows)
            graph.provider_sizes = dict(Counter(task.provider for task in graph.tasks))
        return size

    decorate(runner, "capture_model", capture_model)  # Waking from sleep captures again.
