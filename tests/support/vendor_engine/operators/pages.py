"""Reads and writes a paged cache, [blocks, block, ...], whose blocks may lie apart."""

import torch

from tests.support.vendor_engine.operators.rules import INDICES, require
from vllm_ascend_spec.ascend.ops.operators.operator import within


def require_table(table, lengths, block_size):
    shaped = table.dtype == torch.int32 and table.dim() == 2 and len(table) >= len(lengths)
    require(shaped, "the block table is int32, with a row for each sequence")
    fit = all(0 <= length <= table.shape[1] * block_size for length in lengths)
    require(fit, "each KV length lies within its row of the block table")


def read(cache, blocks, length):
    """Returns a sequence's first `length` tokens. Later entries of `blocks` may be anything."""
    used = blocks[: -(-length // cache.shape[1])]
    require(within(used, 0, len(cache) - 1), "block ids are in the cache")
    return cache.index_select(0, used).flatten(0, 1)[:length]


def write(slots, *pairs):
    """Writes each pair's rows, [tokens, ...], to its cache.

    The pages allow neither a negative slot nor a slot twice. But vllm-ascend gives its padding the
    slot -1, which the kernels skip, and its dummy steps write to the null block.
    """
    one_each = all(slots.shape == (len(rows),) for _, rows in pairs)
    require(slots.dtype in INDICES and one_each, "slots are int32 or int64, one a row")
    blocks, size = pairs[0][0].shape[:2]
    require(within(slots, -1, blocks * size - 1), "slots are in the cache")
    owned = [slot for slot in slots.tolist() if slot >= size]
    require(len(set(owned)) == len(owned), "no slot is written twice")
    live = (slots >= 0).nonzero()[:, 0]
    places = slots[live] // size, slots[live] % size
    for cache, rows in pairs:
        require(cache.shape == (blocks, size, *rows.shape[1:]), "a row has the shape of a slot")
        cache[places] = rows[live]
