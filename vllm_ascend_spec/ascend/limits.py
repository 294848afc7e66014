"""The limits of an Atlas A2 or A3, each with its source.

This module imports nothing, so any process may read it.

A source is a section of a page under docs/zh/custom_APIs/torch_npu/ in Ascend/op-plugin at commit
517f2e7d. Where no page is named, it is that of npu_fused_infer_attention_score.
"""

# A block of the KV cache holds one of these numbers of tokens (PageAttention constraints).
BLOCK_SIZES = (128, 256, 384, 512)
# Attention takes no larger KV length for a request, and no larger head (axis ranges).
MAX_KV_LEN = 262_144
LARGEST_HEAD_SIZE = 512
# One call takes no larger key or value cache (the _v2 page, Q_S = 1 constraints).
MAX_CACHE_ELEMENTS = 2**31 - 1
# With paged, grouped heads, the packed layout takes only this head size (TND constraints).
PACKED_HEAD_SIZE = 128
# The causal and the band mask are squares of this side (sparse_mode).
FIXED_MASK_SIZE = 2048
# vllm-ascend decodes at most 16 query tokens for a request.
MAX_DRAFT_TOKENS = 15

# Latent attention takes only these sizes, and one of these numbers of heads (MLA constraints).
LATENT_SIZE = 512
LATENT_ROPE_SIZE = 64
LATENT_HEADS = (1, 2, 4, 8, 16, 32, 64, 128)
# So many values of an int8 latent share a scale (npu_kv_quant_sparse_flash_attention, parameters).
LATENT_TILE = 128
# An indexer has heads of this size, at most so many of them, and selects at most so many keys
# (npu_lightning_indexer and npu_quant_lightning_indexer, parameters).
INDEX_HEAD_SIZE = 128
MAX_INDEX_HEADS = 64
MAX_SELECTED_KEYS = 2048

# Head sizes and rotary sizes are multiples of this many bytes (npu_mrope, constraints).
ROTARY_BYTES = 64
# Each group of experts counts as rounded up to a multiple of 32 (npu_moe_gating_top_k, parameters).
MAX_EXPERTS = 2048
# One rank holds at most this many experts (npu_grouped_matmul, constraints).
MAX_LOCAL_EXPERTS = 1024
# An int8 weight has at most this many inputs, and as many outputs (npu_quant_matmul, constraints).
MAX_INT8_COLUMNS = 65_535
# An int4 weight has at most this many inputs, and its outputs fill whole int32 words
# (hicann/ops-transformer, gmm/grouped_matmul, the constraints of A8W4).
MAX_INT4_INPUTS = 18_432
INT4S_IN_A_WORD = 8

# Our own kernels work on a recurrent state in strips of columns, so its value size is a multiple
# of STATE_STRIP. With these key sizes, a strip fits the on-chip buffer.
STATE_KEY_SIZES = (32, 64, 128)
STATE_STRIP = 32

# A device has 2,048 streams. A graph takes 1, or 3 with collectives (vllm-ascend 0.11's utils.py).
MAX_GRAPHS = 512
