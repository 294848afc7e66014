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
# With paged, grouped heads, the page gives the packed layout only the first head size (TND
# constraints). The code takes any up to the second (ops-transformer at edf8fb66, RouteToFia).
PACKED_HEAD_SIZE = 128
LARGEST_PACKED_HEAD_SIZE = 256
# From this many query rows on, BSND cuts the keys into pieces of 512 and not of 2,048 or more, so
# more cores share a request (hicann/ops-transformer at 1961c090, CalcInnerSize).
ROWS_FOR_SMALL_PIECES = 17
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

# Memory is registered for a transfer in pages of this many bytes (vllm-ascend 0.35.0rc1 aligns its
# KV caches so).
TRANSFER_ALIGNMENT = 2 * 2**20

# A device has this many streams, unless its driver has software queues (hicann/runtime at
# 681ef761, 06_stream_management.md).
STREAMS = 1984
# These three are from vllm-ascend 0.11's utils.py. A graph takes one stream, and more for each
# process group in which it communicates.
STREAMS_FOR_GRAPHS = 1800
STREAMS_OF_A_GROUP = 40
GRAPH_STREAMS_FOR_A_GROUP = 2
# This limit is our own. Each graph also costs memory, and time at start-up.
MAX_GRAPHS = 512
