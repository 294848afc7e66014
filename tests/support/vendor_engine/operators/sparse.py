"""Sparse attention (DSA): an indexer selects each row's keys. Lengths are device tensors here."""

import torch

from tests.support.vendor_engine.operators import pages
from tests.support.vendor_engine.operators.attention import LATENT_HEADS, LATENT_SIZE, ROPE_SIZE
from tests.support.vendor_engine.operators.rules import (
    C_ASCEND,
    INDICES,
    TORCH_NPU,
    implemented,
    operator,
    poison,
    require,
    require_halves,
    spans,
)
from vllm_ascend_spec.ascend.ops.operators.attention import CAUSAL
from vllm_ascend_spec.ascend.ops.operators.operator import contiguous


def _sequences(query, cache, query_ends, kv_lens, table, layouts, mode):
    """Yields each sequence's rows, its blocks, its KV length and how many keys each row sees."""
    implemented(layouts == ("TND", "PA_BSND"), "packed rows over paged keys")
    require(mode in (0, CAUSAL), "the sparse mode is 0 or 3")
    shaped = cache.dim() == 4 and cache.shape[1] in range(16, 1025, 16) and cache.shape[2] == 1
    require(shaped, "the cache is [blocks, a multiple of 16 up to 1,024, 1, size]")
    typed = query_ends.dtype == kv_lens.dtype == torch.int32
    require(typed, "the lengths are int32")
    alike = query_ends.shape == kv_lens.shape == (len(table),)
    require(alike, "each sequence has both lengths, and one row of the block table")
    lengths = kv_lens.tolist()
    pages.require_table(table, lengths, cache.shape[1])
    for rows, blocks, length in zip(
        spans(query_ends.tolist(), len(query)), table, lengths, strict=True
    ):
        if count := rows.stop - rows.start:
            later_rows = torch.arange(count - 1, -1, -1)[:, None]
            yield rows, blocks, length, length - later_rows * (mode == CAUSAL)


def choose_keys(chosen, query, keys, weights, seen):
    """Fills `chosen` with each row's best among the first `seen` keys, and then with -1."""
    by_head = (query.float() @ keys.float().T).relu()
    scores = (weights[..., None].float() * by_head).sum(dim=1)
    scores.masked_fill_(torch.arange(len(keys)) >= seen, -torch.inf)
    best = scores.argsort(dim=1, descending=True, stable=True)[:, : chosen.shape[-1]]
    chosen.fill_(-1)
    chosen[:, 0, : best.shape[1]] = best.where(best < seen, -1).int()


@operator(TORCH_NPU)
def npu_lightning_indexer(
    query,
    key,
    weights,
    *,
    actual_seq_lengths_query=None,
    actual_seq_lengths_key=None,
    block_table=None,
    layout_query="BSND",
    layout_key="BSND",
    sparse_count=2048,
    sparse_mode=3,
):
    """Returns each row's best keys, and then -1. The rules are those of its page."""
    require_halves(query, key, *([] if weights.dtype == torch.float32 else [weights]))
    shaped = query.shape[-1] == key.shape[-1] == 128 and query.shape[-2] <= 64
    require(shaped, "there are at most 64 heads, of size 128")
    require(weights.shape == query.shape[:-1], "each head of each row has a weight")
    counts = sparse_count in range(1, 2049) or sparse_count in range(3072, 8193, 1024)
    require(counts, "it selects up to 2,048 keys, or a multiple of 1,024 up to 8,192")
    chosen = poison((len(query), 1, sparse_count), torch.int32)
    lengths = actual_seq_lengths_query, actual_seq_lengths_key
    for rows, blocks, length, seen in _sequences(
        query, key, *lengths, block_table, (layout_query, layout_key), sparse_mode
    ):
        keys = pages.read(key, blocks, length)[:, 0]
        choose_keys(chosen[rows], query[rows], keys, weights[rows], seen)
    return chosen, query.new_empty(0)


@operator(C_ASCEND)
def npu_sparse_flash_attention(
    query,
    key,
    value,
    sparse_indices,
    scale_value,
    *,
    block_table=None,
    actual_seq_lengths_query=None,
    actual_seq_lengths_kv=None,
    query_rope=None,
    key_rope=None,
    sparse_block_size=1,
    layout_query="BSND",
    layout_kv="BSND",
    sparse_mode=3,
    attention_mode=2,
    return_softmax_lse=False,
):
    """vllm-ascend's copy of torch_npu's operator. The rules are those of the latter's page."""
    plain = sparse_block_size == 1 and query_rope is not None and not return_softmax_lse
    implemented(plain, "single keys with a rotary part, and no log-sum-exp")
    require_halves(query, key, value, query_rope, key_rope)
    shared = attention_mode == 2 and value.data_ptr() == key.data_ptr()
    require(shared, "the mode is 2, in which the keys are also the values")
    ropes = [rope.shape for rope in (query_rope, key_rope)]
    sized = ropes == [(*each.shape[:-1], ROPE_SIZE) for each in (query, key)]
    sized &= query.shape[-1] == key.shape[-1] == LATENT_SIZE
    require(sized, "latents are 512 wide, and rotary parts 64")
    require(query.shape[-2] in LATENT_HEADS, "the heads are a power of two up to 128")
    shaped = sparse_indices.shape[:-1] == (len(query), 1) and contiguous(sparse_indices)
    require(shaped and sparse_indices.dtype == torch.int32, "indices are int32, [rows, 1, count]")
    output = poison(query.shape, query.dtype)
    lengths = actual_seq_lengths_query, actual_seq_lengths_kv
    for rows, blocks, length, seen in _sequences(
        query, key, *lengths, block_table, (layout_query, layout_kv), sparse_mode
    ):
        chosen = sparse_indices[rows, 0]
        require((chosen < 0).int().diff().ge(0).all(), "a row's valid indices come first")
        chosen = chosen[:, : int((chosen >= 0).sum(dim=1).max())]
        hidden = (chosen < 0) | (chosen >= seen)
        # Only the chosen keys are read. The others give way to a last one of zeros.
        keys = torch.cat([pages.read(each, blocks, length)[:, 0] for each in (key, key_rope)], 1)
        keys = torch.nn.functional.pad(keys.float(), (0, 0, 0, 1))[chosen.where(~hidden, length)]
        scores = torch.cat([query[rows], query_rope[rows]], dim=-1).float() @ keys.mT * scale_value
        weights = scores.masked_fill_(hidden[:, None], -torch.inf).softmax(dim=-1)
        output[rows] = weights.masked_fill_(hidden[:, None], 0) @ keys[..., :LATENT_SIZE]
    return output, torch.empty(0), torch.empty(0)


@operator(TORCH_NPU)
def npu_scatter_nd_update_(self, indices, updates):
    """The rules are those of its page, except that it skips the -1 of vllm-ascend's padding."""
    typed = self.dtype == updates.dtype and indices.dtype in INDICES
    require(typed, "updates have the target's type, and indices are int32 or int64")
    depth = indices.shape[-1]
    shaped = indices.dim() >= 2 and updates.shape == indices.shape[:-1] + self.shape[depth:]
    require(shaped, "each index has an update of the shape that it selects")
    inside = (indices >= -1) & (indices < torch.tensor(self.shape[:depth]))
    require(inside.all(), "indices are in range")
    live = (indices >= 0).all(dim=-1)
    self[indices[live].unbind(dim=-1)] = updates[live]
    return self


@operator(C_ASCEND)
def npu_scatter_nd_update_sk(var, indices, update):
    """vllm-ascend's own kernel for the same job. Its source is in the wheel."""
    npu_scatter_nd_update_(var, indices, update)
