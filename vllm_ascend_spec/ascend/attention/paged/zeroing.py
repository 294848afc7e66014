"""Zeroes each block as it is handed out.

Attention reads up to the host's bound on a length, and Ascend multiplies a hidden key by zero. So a
NaN that a block's last owner left would reach the next one's reply.
"""

from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d

from vllm_ascend_spec.ascend.limits import MAX_CACHE_ELEMENTS
from vllm_ascend_spec.ascend.ops import workspace


class BlockZeroer:
    """vLLM's own follows raw addresses in Triton. This takes many layers in one launch."""

    def __init__(self, config: Any, caches: dict[str, Tensor]) -> None:
        self._blocks: int = config.num_blocks
        # Groups of layers may lie over each other.
        by_size = sorted(config.kv_cache_tensors, key=lambda placed: len(placed.layers))
        self._runs: list[Tensor] = []  # [layers * 2 * blocks, block * kv_heads * head]
        for placed in {placed.offset: placed for placed in by_size}.values():
            layers = [caches[name] for name in placed.layers]  # [blocks, 2, block, kv_heads * head]
            at_once = max(1, MAX_CACHE_ELEMENTS // layers[0].numel())
            for first in range(0, len(layers), at_once):
                rows = len(layers[first : first + at_once]) * 2 * self._blocks
                size = layers[first][0, 0].numel()
                self._runs.append(layers[first].as_strided((rows, size), (size, 1)))

    def warmup(self, num_blocks: int) -> None:
        self.zero_block_ids([0])

    def zero_block_ids(self, block_ids: list[int]) -> None:
        # By layer, so that one upload serves every run: a shorter one takes the start of it.
        firsts, where = np.arange(0, max(map(len, self._runs)), self._blocks), self._runs[0].device
        places = async_tensor_h2d(np.add.outer(firsts, block_ids).ravel(), device=where)
        zeros = cache(partial(torch.zeros, device=where))
        for run in self._runs:
            rows, size = places[: len(run) // self._blocks * len(block_ids)], run.shape[1]
            for some in (rows[part] for part in workspace.parts(len(rows), size)):
                run.index_copy_(0, some, zeros(len(some), size, dtype=run.dtype))
