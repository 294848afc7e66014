"""Fused attention, over packed or paged keys, and the operators that fill and read its cache."""

import inspect
from functools import wraps

import torch

from tests.support.vendor_engine.operators import pages
from tests.support.vendor_engine.operators.rules import (
    TORCH_NPU,
    implemented,
    operator,
    require,
    require_halves,
    spans,
)
from vllm_ascend_spec.ascend import limits
from vllm_ascend_spec.ascend.ops.operators.attention import BAND, CAUSAL, NO_WINDOW, OWN_MASK
from vllm_ascend_spec.ascend.ops.operators.operator import contiguous, same_dtype

LATENT_SIZE, ROPE_SIZE = 512, 64
LATENT_HEADS = (1, 2, 4, 8, 16, 32, 64, 128)
_WORKSPACE_BYTES = 512


def _by_token(cache, kv_heads, block_size):
    """Returns [blocks, block, heads, size], from either layout that the page allows."""
    require(cache.dim() in (3, 4), "a cache is [blocks, block, width] or has a dimension of heads")
    cache = cache.unflatten(2, (kv_heads, -1)) if cache.dim() == 3 else cache.transpose(1, 2)
    require(
        cache.shape[1:3] == (block_size, kv_heads), "a cache has the given block size and heads"
    )
    return cache


def _check_heads(query, key, value, ropes, heads, kv_heads):
    size = query.shape[-1]
    require((query.shape[1], key.shape[-2]) == (heads, kv_heads), "the given head counts are true")
    grouped = heads % kv_heads == 0 and (size == LATENT_SIZE or heads // kv_heads <= 64)
    require(grouped and heads <= 256, "there are at most 256 query heads, and 64 to a KV head")
    alike = key.shape[:-1] == value.shape[:-1] and key.shape[-1] == size
    require(alike, "keys have the query's head size, and as many values")
    if not ropes:
        # The page lists only 128 and 192, but the kernel takes up to 256, as Qwen3.5 needs.
        sizes_fit = size == value.shape[-1] and size in range(16, 257, 16)
        sizes_fit |= (size, value.shape[-1]) == (192, 128)
        require(sizes_fit, "plain heads are a multiple of 16 up to 256, or 192 with values of 128")
        return
    shapes = [(*each.shape[:-1], ROPE_SIZE) for each in (query, key)]
    require([rope.shape for rope in ropes] == shapes, "rotary parts are 64 wide, one for each head")
    sizes_fit = size == value.shape[-1] and size in (128, LATENT_SIZE)
    require(sizes_fit, "with a rotary part, the head size is 128 or 512")
    latent_heads = heads in LATENT_HEADS and kv_heads == 1
    require(size == 128 or latent_heads, "a latent has one head, for a power of two up to 128")


def _check_mask(mask, mode):
    require(mode in range(5), "the sparse mode is at most 4")
    implemented(mode in (CAUSAL, BAND) or (mode == OWN_MASK and mask is None), "fixed masks")
    if mode != OWN_MASK:
        fixed = mask is not None and mask.squeeze().shape == (limits.FIXED_MASK_SIZE,) * 2
        require(fixed, "a causal or band mode has the mask of 2,048 by 2,048")
        corner = mask.squeeze()[:2, :2].bool().tolist() == [[False, True], [False, False]]
        typed = mask.dtype in (torch.bool, torch.int8, torch.uint8)
        require(corner and typed, "the mask is bool, int8 or uint8, and hides the upper triangle")


def _attend(query, key, value, scale, hidden):
    """Returns one sequence's outputs and log-sum-exps. A row that sees no key gives zeros."""
    grouped = query.float().unflatten(1, (key.shape[1], -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, key.float()) * scale
    total = scores.masked_fill_(hidden, -torch.inf).logsumexp(dim=-1, keepdim=True)
    # A hidden value is multiplied by zero, not skipped, so a NaN in it shows.
    weights = (scores - total).exp().masked_fill_(hidden, 0)
    output = torch.einsum("hgqk,khd->qhgd", weights, value.float())
    return output.flatten(1, 2), total.flatten(0, 1).transpose(0, 1)


def _fused_attention(
    query,
    key,
    value,
    *,
    ropes,  # of the query and the key
    mask,
    query_ends,
    kv_lens,  # cumulative unless the keys are paged
    table,
    block_size,
    heads,
    kv_heads,
    scale,
    window,  # how many keys before and after its own a row sees, in the band mode
    layout,
    mode,
    with_lse,
):
    """The rules are those of the two pages, and of the checks that CANN makes on an A2.

    The latter are in ops-transformer, attention/fused_infer_attention_score/op_host/arch22. Neither
    has the limit of 16 rows a request that vllm-ascend asserts for itself.
    """
    implemented(layout in ("TND", "TND_NTD", "BNSD_NBSD"), "packed rows, or one for each sequence")
    require((ropes[0] is None) == (ropes[1] is None), "both rotary parts are given, or neither")
    ropes, kv_heads = [rope for rope in ropes if rope is not None], kv_heads or heads
    require_halves(query, key, value, *ropes)
    _check_mask(mask, mode)
    if layout == "BNSD_NBSD":
        implemented(query.shape[2] == 1 and table is not None, "one row over paged keys")
        query, query_ends = query[:, :, 0], range(1, len(query) + 1)
        ropes = [ropes[0][:, :, 0], ropes[1]] if ropes else []
        kv_lens = kv_lens and kv_lens[: len(query)]  # In this layout, spare lengths are ignored.
    require(query.dim() == 3, "packed queries are [tokens, heads, size]")
    require(query_ends is not None and kv_lens is not None, "both kinds of length are given")
    query_ends, kv_lens = [int(n) for n in query_ends], [int(n) for n in kv_lens]
    require(len(query_ends) == len(kv_lens) <= 4096, "each sequence has both lengths")
    require(query_ends[-1:] == [len(query)], "the last query length is the number of rows")
    sequences = spans(query_ends, len(query))
    stored = [key, value, *ropes[1:]]
    if table is None:
        require(kv_lens[-1] == len(key), "the last KV length is the number of packed keys")
        keys_of = [[each[span] for each in stored] for span in spans(kv_lens, len(key))]
    else:
        require(block_size in range(16, 1025, 16), "the block size is a multiple of 16 up to 1,024")
        stored = [_by_token(cache, kv_heads, block_size) for cache in stored]
        pages.require_table(table, kv_lens, block_size)
        if ropes and layout != "BNSD_NBSD":
            require(len(table) == len(kv_lens), "packed latents have no spare row in the table")
        keys_of = [
            [pages.read(cache, blocks, length * (rows.stop > rows.start)) for cache in stored]
            for blocks, length, rows in zip(table, kv_lens, sequences, strict=False)
        ]
    _check_heads(query, *stored[:2], ropes[:1] + stored[2:], heads, kv_heads)

    output = query.new_empty(len(query), heads, stored[1].shape[-1])
    lse, whole_query = torch.empty(len(query), heads, 1), torch.cat([query, *ropes[:1]], dim=-1)
    before, after = {OWN_MASK: (NO_WINDOW, NO_WINDOW), CAUSAL: (NO_WINDOW, 0), BAND: window}[mode]
    for rows, (keys, values, *rope) in zip(sequences, keys_of, strict=True):
        # The last row belongs to the last key.
        back = torch.arange(rows.start - rows.stop, 0)[:, None] - torch.arange(-len(keys), 0)
        hidden, keys = (back > before) | (back < -after), torch.cat([keys, *rope], dim=-1)
        output[rows], lse[rows] = _attend(whole_query[rows], keys, values, scale, hidden)
    if layout != "TND":
        output = output.transpose(0, 1).contiguous()
    if layout == "BNSD_NBSD":
        output, lse = output[:, :, None], lse[..., None]
    return output, (lse if with_lse else lse.new_empty(0))


def _with_forms_for_graphs(formula):
    """Adds the form that writes to given tensors, and the query for that form's workspace."""

    def out(*args, workspace=None, out, **kwargs):
        is_large = workspace is None or workspace.nbytes >= _WORKSPACE_BYTES
        require(is_large, "the workspace is as large as its query said")
        for given, result in zip(out, formula(*args, **kwargs), strict=True):
            if result.numel():
                fits = (given.shape, given.dtype) == (result.shape, result.dtype)
                require(fits, "an output has its result's shape and type")
                given.copy_(result)
        return tuple(out)

    @wraps(formula, updated=())
    def get_max_workspace(*args, **kwargs):
        inspect.signature(formula).bind(*args, **kwargs)
        return torch.empty(_WORKSPACE_BYTES, dtype=torch.uint8)

    formula.out = out
    TORCH_NPU[f"_{formula.__name__}_get_max_workspace"] = get_max_workspace
    return formula


@_with_forms_for_graphs
@operator(TORCH_NPU)
def npu_fused_infer_attention_score(
    query,
    key,
    value,
    *,
    atten_mask=None,
    actual_seq_lengths=None,
    actual_seq_lengths_kv=None,
    antiquant_scale=None,
    block_table=None,
    query_rope=None,
    key_rope=None,
    num_heads=1,
    scale=1.0,
    pre_tokens=NO_WINDOW,
    next_tokens=NO_WINDOW,
    input_layout="BSH",
    num_key_value_heads=0,
    sparse_mode=0,
    block_size=0,
    antiquant_mode=0,
    softmax_lse_flag=False,
):
    """For grouped heads, and for the prefill of latent attention."""
    implemented(antiquant_scale is None and antiquant_mode == 0, "keys that are not quantized")
    return _fused_attention(
        query,
        key,
        value,
        ropes=(query_rope, key_rope),
        mask=atten_mask,
        query_ends=actual_seq_lengths,
        kv_lens=actual_seq_lengths_kv,
        table=block_table,
        block_size=block_size,
        heads=num_heads,
        kv_heads=num_key_value_heads,
        scale=scale,
        window=(pre_tokens, next_tokens),
        layout=input_layout,
        mode=sparse_mode,
        with_lse=softmax_lse_flag,
    )


@_with_forms_for_graphs
@operator(TORCH_NPU)
def npu_fused_infer_attention_score_v2(
    query,
    key,
    value,
    *,
    query_rope=None,
    key_rope=None,
    atten_mask=None,
    actual_seq_qlen=None,
    actual_seq_kvlen=None,
    block_table=None,
    num_query_heads=1,
    num_key_value_heads=0,
    softmax_scale=1.0,
    pre_tokens=NO_WINDOW,
    next_tokens=NO_WINDOW,
    input_layout="BSH",
    sparse_mode=0,
    block_size=0,
    return_softmax_lse=False,
):
    """The same operator under other names, with which latent attention decodes."""
    return _fused_attention(
        query,
        key,
        value,
        ropes=(query_rope, key_rope),
        mask=atten_mask,
        query_ends=actual_seq_qlen,
        kv_lens=actual_seq_kvlen,
        table=block_table,
        block_size=block_size,
        heads=num_query_heads,
        kv_heads=num_key_value_heads,
        scale=softmax_scale,
        window=(pre_tokens, next_tokens),
        layout=input_layout,
        mode=sparse_mode,
        with_lse=return_softmax_lse,
    )


@operator(TORCH_NPU)
def npu_scatter_pa_kv_cache(
    key, value, key_cache, value_cache, slot_mapping, *, cache_mode="PA_NZ"
):
    """The rules are those of its page, except that vllm-ascend's blocks may lie apart."""
    implemented(cache_mode in (None, "Norm"), "caches in the plain format")
    require(same_dtype(key, value, key_cache, value_cache), "rows and caches have one type")
    require(key.dim() == value.dim() == 3, "rows are [tokens, heads, size]")
    dense = contiguous(key, value, slot_mapping, key_cache[0], value_cache[0])
    require(dense, "rows, slots and each block are contiguous")
    pages.write(slot_mapping, (key_cache, key), (value_cache, value))


@operator(TORCH_NPU)
def npu_gather_pa_kv_cache(
    key_cache, value_cache, block_tables, seq_lens, key, value, *, seq_offset=None
):
    """Packs each sequence's tokens from its offset on.

    It has no page, so the rules are those of attention/gather_pa_kv_cache in ops-transformer.
    """
    lengths = seq_lens.tolist()
    starts = [0] * len(lengths) if seq_offset is None else seq_offset.tolist()
    implemented(not any(n % key_cache.shape[1] for n in starts), "offsets of whole blocks")
    ends = [start + length for start, length in zip(starts, lengths, strict=True)]
    pages.require_table(block_tables, ends, key_cache.shape[1])
    for cache, packed in ((key_cache, key), (value_cache, value)):
        fits = packed.dtype == cache.dtype and packed.shape == (sum(lengths), *cache.shape[2:])
        require(fits, "an output has the cache's type, and a row for each token")
        rows = zip(block_tables, starts, ends, strict=False)
        found = [pages.read(cache, blocks, end)[start:] for blocks, start, end in rows]
        packed.copy_(torch.cat(found))
