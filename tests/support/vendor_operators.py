"""Puts the CPU's kernels behind torch-npu's real schemas, so that each `on_npu` itself runs.

Each kernel reads its arguments as the vendor's documents define them, defaults included. Every
result must have the shape and type that the vendor's own shape function gives.
"""

from collections import Counter
from functools import cache
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support import vendor
from vllm_ascend_spec.ascend.ops.operators.attention import BAND, CAUSAL, NO_WINDOW, OWN_MASK
from vllm_ascend_spec.ascend.ops.operators.table import OPERATORS
from vllm_ascend_spec.ascend.runtime.emulator.device import native

ON_CPU = SimpleNamespace(**{name: operator.body for name, operator in OPERATORS.items()})
calls = Counter()
_WORKSPACE = 64
_BY_COUNTS_OF_ROWS = {"split_item": 2, "group_type": 0, "group_list_type": 1}
_QINT8 = 12  # as the dispatcher passes torch.qint8


def npu_fused_infer_attention_score(query, key, value, **named):
    mode = named.get("sparse_mode", 0)
    assert named["num_heads"] == query.shape[-2] and named["block_size"] == key.shape[1]
    assert named["num_key_value_heads"] * query.shape[-1] == key.shape[-1]
    if mode == BAND:
        assert named["next_tokens"] == 0
    if mode != OWN_MASK:
        assert torch.equal(named["atten_mask"][:2, :2], torch.ones(2, 2).triu(1).bool())
    assert query.dim() == len(named["input_layout"])
    if "query_rope" in named:
        assert key.data_ptr() == value.data_ptr() and mode != BAND
        caches = key, named["key_rope"], named["block_table"], named["atten_mask"]
        rest = mode, named["actual_seq_lengths"], named.get("scale", 1.0)
        lengths = {"actual_seq_lengths_kv": named["actual_seq_lengths_kv"]}
        return (ON_CPU.latent_attention(query, named["query_rope"], *caches, *rest, **lengths),)
    look_back = named.get("pre_tokens", NO_WINDOW) if mode == BAND else NO_WINDOW
    output = ON_CPU.attention(
        query,
        key,
        value,
        named["block_table"],
        named["atten_mask"],
        mode,
        look_back,
        named["actual_seq_lengths"],
        named.get("scale", 1.0),
        actual_seq_lengths_kv=named["actual_seq_lengths_kv"],
    )
    return (output,)


def _attention_into(*tensors, workspace, out, **named):
    assert workspace.numel() == _WORKSPACE and len(out) == 2
    out[0].copy_(torch.ops.npu.npu_fused_infer_attention_score(*tensors, **named)[0])
    calls["attention in a graph"] += 1
    return tuple(out)


def _packed_batch(named, suffix):
    """Returns the block table and both lengths, of a causal, packed and paged call."""
    assert (named.pop("layout_query"), named.pop(f"layout_{suffix}")) == ("TND", "PA_BSND")
    assert named.pop("sparse_mode", CAUSAL) == CAUSAL
    names = "block_table", "actual_seq_lengths_query", f"actual_seq_lengths_{suffix}"
    return [named.pop(name) for name in names]


def npu_lightning_indexer(query, key, weights, *, sparse_count=2048, **named):
    batch = _packed_batch(named, "key")
    assert not named
    return (ON_CPU.select_keys(query, key.squeeze(2), weights, *batch, sparse_count),)


def npu_quant_lightning_indexer(query, key, *others, sparse_count=2048, **named):
    batch, (*tensors, query_mode, key_mode) = _packed_batch(named, "key"), others
    assert not named and query_mode == key_mode == 0
    return ON_CPU.quant_select_keys(query, key.squeeze(2), *tensors, *batch, sparse_count)


def npu_sparse_flash_attention(query, key, value, chosen, scale, *, query_rope, key_rope, **named):
    batch, caches = _packed_batch(named, "kv"), (key.squeeze(2), key_rope.squeeze(2))
    assert named == {"attention_mode": 2} and key.data_ptr() == value.data_ptr()
    return (ON_CPU.sparse_attention(query, query_rope, *caches, chosen, *batch, scale),)


def npu_kv_quant_sparse_flash_attention(query, key, value, chosen, scale, *modes, **named):
    batch = _packed_batch(named, "kv")
    assert named == {"attention_mode": 2} and modes == (2, 2) and key.data_ptr() == value.data_ptr()
    return ON_CPU.quant_sparse_attention(query, key.squeeze(2), chosen, *batch, scale)


def npu_scatter_nd_update_(cache, indices, updates):
    ON_CPU.write_rows(cache, indices.squeeze(1), updates)
    return cache


def npu_transpose_batchmatmul(x, weight, *, perm_x1=(0, 1, 2), perm_y=(1, 0, 2)):
    assert x.shape[1] * x.shape[2] < 65_536 or tuple(perm_x1) == (0, 1, 2)
    by_row, packed = (
        x.permute(*perm_x1).transpose(0, 1),
        native().pack_experts(weight.mT.contiguous()),
    )
    return ON_CPU.head_matmul(by_row, packed, weight.shape[2]).transpose(0, 1).permute(*perm_y)


def npu_scatter_pa_kv_cache(*tensors, cache_mode="PA_NZ"):
    assert cache_mode == "Norm"
    ON_CPU.write_kv(*tensors)


def npu_rms_norm(x, gamma, epsilon=1e-6):
    return (ON_CPU.rms_norm(x, gamma, epsilon),)


def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    normed, total = ON_CPU.add_rms_norm(x1, x2, gamma, epsilon)
    return normed, None, total


def npu_mrope(*args, mrope_section=None, rotary_mode="half"):
    assert mrope_section == [0, 0, 0]
    # As op-plugin's RopeWithSinCosCacheKernelNpuOpApi.cpp spells them; its page is wrong.
    return ON_CPU.rotary(*args, {"half": False, "interleave": True}[rotary_mode])


def npu_swiglu(x):
    return ON_CPU.swiglu(x)


def npu_top_k_top_p(logits, p, k):
    return ON_CPU.top_k_top_p(logits, p, k)


def npu_moe_gating_top_k(x, k, *, bias=None, k_group=1, group_count=1, **modes):
    by_best_two = modes.pop("group_select_mode", 0) == 1
    assert group_count == 1 or by_best_two == (bias is not None)
    sigmoid = modes.pop("norm_type", 0) == 1
    assert not modes
    return ON_CPU.choose_experts(x, bias, k, group_count, k_group, sigmoid)


def npu_moe_init_routing_v2(x, expert_idx, *, expert_num, active_expert_range, **modes):
    sort = {-1: ON_CPU.sort_by_expert, 1: ON_CPU.quant_sort_by_expert}[modes.pop("quant_mode", -1)]
    # The other modes' defaults give each choice's place.
    assert modes == {"expert_tokens_num_flag": True, "expert_tokens_num_type": 1}
    return sort(x, expert_idx, expert_num, *active_expert_range)


def npu_moe_token_unpermute(rows, places, weights):
    return ON_CPU.mix_experts(rows, places, weights)


def npu_grouped_matmul_swiglu_quant_v2(x, weight, weight_scale, x_scale, counts, **modes):
    assert modes == {"group_list_type": 1} and len(weight) == 1 and weight[0].is_contiguous()
    packed = native().pack_int8(weight[0].mT.contiguous())
    return ON_CPU.quant_grouped_swiglu(x, packed, *weight_scale, x_scale, counts)


def npu_grouped_matmul(x, weight, *, group_list, **modes):
    if weight[0].dtype == torch.int32:
        return _grouped_int4_matmul(x, weight, group_list, **modes)
    if x[0].dtype == torch.int8:
        return _grouped_int8_matmul(x, weight, group_list, **modes)
    assert modes == _BY_COUNTS_OF_ROWS and len(x) == len(weight) == 1
    packed = native().pack_experts(weight[0].mT.contiguous())
    return [ON_CPU.grouped_matmul(x[0], packed, group_list, weight[0].shape[2])]


def _grouped_int8_matmul(x, weight, counts, scale, per_token_scale, bias=(None,), **modes):
    dtype = modes.pop("output_dtype", torch.int8)
    assert modes == _BY_COUNTS_OF_ROWS and len(x) == len(weight) == 1
    packed = native().pack_int8(weight[0].mT.contiguous())
    return [ON_CPU.quant_grouped_matmul(*x, packed, *scale, *per_token_scale, *bias, counts, dtype)]


def _grouped_int4_matmul(x, weight, counts, scale, bias, per_token_scale, output_dtype, **modes):
    assert modes == _BY_COUNTS_OF_ROWS
    others = *scale, *bias, *per_token_scale, counts, output_dtype
    return [ON_CPU.int4_grouped_matmul(*x, native().pack_int4(*weight), *others)]


def npu_dynamic_quant(x):
    return ON_CPU.dynamic_quant(x)


def npu_quantize(x, scales, zero_points, dtype, axis=1, div_mode=True):
    assert dtype == _QINT8 and axis > -2 and not div_mode  # any such axis is the last
    return ON_CPU.static_quant(x, scales, zero_points)


def npu_quant_matmul(x1, x2, scale, *, pertoken_scale=None, bias=None, output_dtype=torch.int8):
    packed = native().pack_int8(x2.T.contiguous()[None])
    return ON_CPU.quant_matmul(x1, packed, scale, pertoken_scale, bias, output_dtype)


KERNELS = {name: kernel for name, kernel in globals().items() if name.startswith("npu_")}


def _held_to_its_shape_function(name, kernel):
    def run(*args, **kwargs):
        calls[name] += 1
        result = kernel(*args, **kwargs)
        args, kwargs = tree_map_only(torch.Tensor, lambda t: t.to("meta"), (args, kwargs))
        wanted = getattr(torch.ops.npu, name)(*args, **kwargs)
        if isinstance(result, tuple):  # outputs that we do not use are left as zeros
            given = dict(enumerate(result))
            result = tuple(
                torch.zeros_like(shape, device="cpu") if given.get(i) is None else given[i]
                for i, shape in enumerate(wanted)
            )
        described = [
            [(t.shape, t.dtype) for t in tree_leaves(each) if t is not None]
            for each in (result, wanted)
        ]
        assert described[0] == described[1], name
        return result

    return run


@cache
def define():
    library, _ = vendor.define_operators()
    for name, kernel in KERNELS.items():
        library.impl(name, _held_to_its_shape_function(name, kernel), "CPU")
    library.impl("npu_fused_infer_attention_score.out", _attention_into, "CPU")
    library.impl(
        "_npu_fused_infer_attention_score_get_max_workspace",
        lambda *tensors, **named: torch.empty(_WORKSPACE, dtype=torch.uint8),
        "CPU",
    )


def serve_through_the_schemas():
    define()
    for operator in OPERATORS.values():
        if operator.page in KERNELS:
            operator.calls_torch_npu, operator.body = True, operator.on_npu
