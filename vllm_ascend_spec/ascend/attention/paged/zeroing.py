"""Zeroes each KV block when it is allocated to a request.

Attention reads up to the host's upper bound on a KV length, and Ascend hides a masked position by
multiplying it by zero. A NaN that a block's previous owner left would survive that, and reach the
next owner's reply. Sparse attention takes exact lengths, so its caches are left as they are.
"""

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.kv_cache_interface import KVCacheConfig

from vllm_ascend_spec.ascend.limits import MAX_CACHE_ELEMENTS
from vllm_ascend_spec.ascend.ops import workspace

# The tensor of zeros fits in the memory reserved for sampling, which is free when a step begins.
_MAX_ZERO_BYTES = workspace.BYTES // 4


class BlockZeroer:
    """Replaces vLLM's zeroer, which follows raw addresses in a Triton kernel.

    It views adjacent layers as one matrix with a row for each block of K, of V or of latents, so
    that one `index_copy_` zeroes a block in many layers.
    """

    def __init__(self, config: KVCacheConfig, caches: dict[str, Tensor]) -> None:
        """`caches` maps each layer that needs zeroing to its KV cache, and has no other layer."""
        self._num_blocks: int = config.num_blocks
        self._views: list[Tensor] = []  # each [layers * slots * blocks, block * width]
        # KV cache groups may overlap. Of those at one offset, the one with most layers is kept.
        zeroed = (placed for placed in config.kv_cache_tensors if placed.layers[0] in caches)
        by_size = sorted(zeroed, key=lambda placed: len(placed.layers))
        for placed in {placed.offset: placed for placed in by_size}.values():
            layers = [caches[name] for name in placed.layers]  # [blocks, slots, block, width]
            layers_per_view = max(1, MAX_CACHE_ELEMENTS // layers[0].numel())
            for first in range(0, len(layers), layers_per_view):
                slots = len(layers[first : first + layers_per_view]) * layers[0].shape[1]
                rows = slots * self._num_blocks
                width = layers[first][0, 0].numel()
                self._views.append(layers[first].as_strided((rows, width), (width, 1)))

    def warmup(self, num_blocks: int) -> None:
        self.zero_block_ids([0])

    def zero_block_ids(self, block_ids: list[int]) -> None:
        if not self._views:
            return
        device = self._views[0].device
        # The rows are ordered by layer, so one upload serves every view: a shorter view takes a
        # prefix of it.
        first_rows = np.arange(0, max(map(len, self._views)), self._num_blocks)
        all_rows = async_tensor_h2d(np.add.outer(first_rows, block_ids).ravel(), device=device)
        writes = []
        for view in self._views:
            rows = all_rows[: len(view) // self._num_blocks * len(block_ids)]
            most = max(1, _MAX_ZERO_BYTES // view[0].nbytes)
            writes += [(view, rows[first : first + most]) for first in range(0, len(rows), most)]
        # A drafter may have another dtype than its target, so the zeros are shared as bytes.
        size = max(len(rows) * view[0].nbytes for view, rows in writes)
        zeros = torch.zeros(size, dtype=torch.uint8, device=device)
        for view, rows in writes:
            own = zeros[: len(rows) * view[0].nbytes].view(view.dtype)
            view.index_copy_(0, rows, own.view(len(rows), -1))
