"""Lets us run made-up requests through a worker, as vLLM's `warmup_kernels` does.

That function has no argument for the steps to run, and its helpers are private.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from vllm_ascend_spec.upstream import releases

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner


def warm_up_blocks(runner: "GPUModelRunner", tokens: int, most: int) -> list[list[list[int]]]:
    """Returns the KV blocks, by group, of up to `most` requests of so many tokens each. No
    scheduler exists yet, so every block is free."""
    from vllm.v1.worker.extensible_kv_cache import ensure_kv_cache_blocks, num_committable_kv_blocks
    from vllm.v1.worker.gpu.warmup import _warmup_block_counter

    cache = runner.kv_cache_config
    counts = [_warmup_block_counter(runner)(tokens, group) for group in cache.kv_cache_groups]
    # The ids are valid in every pool of blocks, whichever a group draws from.
    capacity = min([num_committable_kv_blocks(runner), *releases.sizes_of_other_pools(cache)])
    requests = min(most, (capacity - 1) // max(sum(counts), 1))
    ensure_kv_cache_blocks(runner, 1 + requests * sum(counts))
    ids = iter(range(1, capacity))  # Block 0 is the null block.
    return [[[next(ids) for _ in range(count)] for count in counts] for _ in range(requests)]


@contextmanager
def as_in_warm_up(runner: "GPUModelRunner") -> Iterator[None]:
    """Hides the block's steps from whatever learns from real ones, or sends them elsewhere."""
    import numpy as np

    with ExitStack() as stack:
        # A request with no seed draws one from NumPy's generator.
        stack.callback(np.random.set_state, np.random.get_state())
        runner.kv_connector.set_disabled(True)
        stack.callback(runner.kv_connector.set_disabled, False)
        stack.enter_context(runner.eplb.suppress())
        if runner.kv_block_zeroer is not None:
            stack.callback(runner.kv_block_zeroer.zero_block_ids, [0])
        if runner.speculator is not None:
            stack.callback(runner.speculator.reset_state)
        yield
