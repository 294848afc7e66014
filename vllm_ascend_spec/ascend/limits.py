"""Limits of an Atlas A2 or A3, each with its source. Imports nothing, so any process may read it.

Pages are under docs/zh/custom_APIs/torch_npu/ in Ascend/op-plugin at commit 517f2e7d. Those not
named are npu_fused_infer_attention_score's.
"""

BLOCK_SIZES = (128, 256, 384, 512)  # PageAttention constraints
MAX_KV_LEN = 262_144  # of a request; axis ranges
MAX_CACHE_ELEMENTS = 2**31 - 1  # in one call; the _v2 page, Q_S = 1 constraints
LARGEST_HEAD_SIZE = 512  # axis ranges
PACKED_HEAD_SIZE = 128  # the only one for paged, grouped heads; TND constraints
FIXED_MASK_SIZE = 2048  # of the causal and the band mask; sparse_mode
MAX_DRAFT_TOKENS = 15  # vllm-ascend decodes at most 16 query tokens a request
ROTARY_BYTES = 64  # head and rotary sizes are multiples of it; npu_mrope, constraints
MAX_EXPERTS = 2048  # with each group rounded up to 32; npu_moe_gating_top_k, parameters
MAX_LOCAL_EXPERTS = 1024  # of one rank; npu_grouped_matmul, constraints
MAX_INT8_COLUMNS = 65_535  # of inputs, and of outputs; npu_quant_matmul, constraints
# Of a recurrent state, in our own kernels: the keys that fit the on-chip buffer, and its columns.
STATE_KEY_SIZES, STATE_STRIP = (32, 64, 128), 32
# Of a device's 2,048 streams a graph takes 1, or 3 with collectives: vllm-ascend 0.11's utils.py.
MAX_GRAPHS = 512
