"""The formulas that stand for the vendor's operators: what they take, refuse and compute."""

import ast
import inspect
import re
from pathlib import Path

import pytest
import torch
from torch.nn.functional import conv1d, normalize, rms_norm, scaled_dot_product_attention, silu
from torch.testing import assert_close

from tests.support import vendor
from tests.support.vendor_engine import operators
from tests.support.vendor_engine.operators import C_ASCEND, FLA, TORCH_NPU, recurrent
from vllm_ascend_spec.ascend.ops.operators.attention import fixed_mask
from vllm_ascend_spec.ascend.runtime.emulator.audit import ContractError

FORMULAS = TORCH_NPU | C_ASCEND | FLA
GROUPED, LATENT = "npu_fused_infer_attention_score", "npu_fused_infer_attention_score_v2"
INDEXER, SPARSE = "npu_lightning_indexer", "npu_sparse_flash_attention"
DECODE_RULE, PREFILL_RULE = "recurrent_gated_delta_rule", "chunk_gated_delta_rule_fwd"
# Two requests of 3 and 2 rows, the first of which reaches into its second block.
ROWS, KV_LENS, BLOCK = [slice(0, 3), slice(3, 5)], [20, 7], 16


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def noise(*shape):
    """Returns numbers that bfloat16 holds exactly."""
    return torch.randn(shape).bfloat16().float()


def table():
    return ints([3, 1], [2, -1])  # An entry past a request's end is never read.


def tokens_of(cache, request):
    return cache[table()[request]].flatten(0, 1)[: KV_LENS[request]]


def _paged(mode=3):
    return {"block_table": table(), "sparse_mode": mode}


def _rule_inputs(rows):
    query, key = normalize(noise(2, rows, 2, 128), dim=-1).bfloat16().float()
    return query, key, noise(rows, 4, 128), -noise(rows, 4).abs() / 8, noise(rows, 4).abs() / 4


def _scatter():
    return noise(6, 4), ints([4], [-1], [1]), noise(3, 4)


def _sparse():
    latents = noise(4, BLOCK, 1, 512)
    chosen = ints([17, 2, 19], [0, 18, -1], [19, 5, 3], [1, -1, -1], [6, 0, 3])[:, None]
    return _paged() | {
        "query": noise(5, 2, 512),
        "key": latents,
        "value": latents,
        "sparse_indices": chosen,
        "scale_value": 0.05,
        "actual_seq_lengths_query": ints(3, 5),
        "actual_seq_lengths_kv": ints(*KV_LENS),
        "query_rope": noise(5, 2, 64),
        "key_rope": noise(4, BLOCK, 1, 64),
        "layout_query": "TND",
        "layout_kv": "PA_BSND",
    }


# A lawful call of each operator: its leading arguments, or all of them by name, or both.
CALLS = {
    "npu_rms_norm": lambda: (noise(3, 32), noise(32)),
    "npu_gemma_rms_norm": lambda: (noise(3, 32), noise(32)),
    "npu_add_rms_norm": lambda: (noise(3, 32), noise(3, 32), noise(32)),
    "npu_add_rms_norm_bias": lambda: (noise(3, 32), noise(3, 32), noise(32), noise(32)),
    "npu_swiglu": lambda: (noise(3, 32),),
    "npu_mrope": lambda: (ints(4, 0, 2), noise(3, 128), noise(3, 64), noise(5, 32), 64),
    "npu_top_k_top_p": lambda: (noise(2, 16), None, ints(3, 1)),
    "_npu_matmul_add_fp32": lambda: (noise(2, 4), noise(2, 4), noise(4, 4)),
    GROUPED: lambda: (
        *(noise(5, 4, 128), noise(4, BLOCK, 256), noise(4, BLOCK, 256)),
        _paged()
        | {"atten_mask": fixed_mask("cpu"), "input_layout": "TND", "block_size": BLOCK}
        | {"actual_seq_lengths": [3, 5], "actual_seq_lengths_kv": KV_LENS}
        | {"num_heads": 4, "num_key_value_heads": 2, "scale": 0.1},
    ),
    LATENT: lambda: (
        *(noise(5, 2, 512), *[noise(4, 1, BLOCK, 512)] * 2),
        _paged()
        | {"query_rope": noise(5, 2, 64), "key_rope": noise(4, 1, BLOCK, 64)}
        | {"atten_mask": fixed_mask("cpu"), "input_layout": "TND_NTD", "block_size": BLOCK}
        | {"actual_seq_qlen": [3, 5], "actual_seq_kvlen": KV_LENS}
        | {"num_query_heads": 2, "num_key_value_heads": 1, "softmax_scale": 0.05},
    ),
    "npu_scatter_pa_kv_cache": lambda: (
        *(*noise(2, 3, 2, 8), *noise(2, 4, BLOCK, 2, 8), ints(17, -1, 63)),
        {"cache_mode": "Norm"},
    ),
    "npu_gather_pa_kv_cache": lambda: (
        *(*noise(2, 4, BLOCK, 1, 8), table(), ints(4, 7), *noise(2, 11, 1, 8)),
        {"seq_offset": ints(BLOCK, 0)},
    ),
    "npu_interleave_rope": lambda: (noise(3, 2, 1, 64), *noise(2, 3, 1, 1, 32).tile(2)),
    "npu_kv_rmsnorm_rope_cache": lambda: (
        *(noise(2, 1, 1, 576), noise(512), *noise(2, 2, 1, 1, 32).tile(2), torch.tensor([17, -1])),
        *(noise(4, BLOCK, 1, 64), noise(4, BLOCK, 1, 512)),
        {"cache_mode": "PA", "is_output_kv": True},
    ),
    "npu_transpose_batchmatmul": lambda: (
        noise(3, 2, 16),
        noise(2, 16, 32),
        {"perm_x1": (1, 0, 2)},
    ),
    "npu_attention_update": lambda: (list(noise(2, 3)), list(noise(2, 3, 8)), 1),
    INDEXER: lambda: (
        *(noise(5, 16, 128), noise(4, BLOCK, 1, 128), noise(5, 16)),
        _paged()
        | {"actual_seq_lengths_query": ints(3, 5), "actual_seq_lengths_key": ints(*KV_LENS)}
        | {"layout_query": "TND", "layout_key": "PA_BSND", "sparse_count": 8},
    ),
    SPARSE: lambda: (_sparse(),),
    "npu_scatter_nd_update_": _scatter,
    "npu_scatter_nd_update_sk": _scatter,
    "npu_moe_gating_top_k": lambda: (
        *(noise(9, 16), 3),
        {"bias": noise(16) / 4, "k_group": 2, "group_count": 4, "group_select_mode": 1}
        | {"norm_type": 1, "routed_scaling_factor": 2.5},
    ),
    "npu_moe_init_routing_v2": lambda: (
        *(noise(3, 16), ints([0, 3], [2, 1], [3, 2])),
        {"expert_num": 4, "expert_tokens_num_flag": True, "expert_tokens_num_type": 1},
    ),
    "npu_grouped_matmul": lambda: (
        *([noise(6, 16)], [noise(2, 16, 16)]),
        {
            "group_list": torch.tensor([4, 2]),
            "group_list_type": 1,
            "split_item": 2,
            "group_type": 0,
        },
    ),
    "npu_moe_token_unpermute": lambda: (noise(4, 16), ints(2, 0, 1, 3), noise(2, 2)),
    "causal_conv1d_fn": lambda: (
        *(noise(5, 16), noise(4, 16), None, noise(4, 6, 16), ints(0, 3, 5), ints(2, 1)),
        torch.tensor([True, False]),
    ),
    "causal_conv1d_update": lambda: (
        *(noise(5, 16), noise(4, 6, 16), noise(4, 16), None, "silu"),
        *(ints(2, 1), ints(1, 4), ints(0, 3, 5), 4),
    ),
    DECODE_RULE: lambda: (
        dict(zip(("query", "key", "value", "g", "beta"), _rule_inputs(5), strict=True))
        | {"state": noise(9, 4, 128, 128), "scale": 128**-0.5, "actual_seq_lengths": ints(0, 3, 2)}
        | {
            "ssm_state_indices": ints([1, 2, 3, 4], [8, 7, 6, 5]),
            "num_accepted_tokens": ints(2, 4),
        },
    ),
    PREFILL_RULE: lambda: (
        *(each[None] for each in _rule_inputs(71)),
        {"initial_state": noise(2, 4, 128, 128), "cu_seqlens": (0, 70, 71), "layout": "BSND"}
        | {"chunk_indices": (0, 0, 0, 1, 1, 0), "output_final_state": True, "state_v_first": True},
    ),
}


def arguments(name, **changes):
    """Returns the lawful call by name. A change is a value, or a function of the old one."""
    torch.manual_seed(0)
    *leading, last = given = CALLS[name]()
    args, kwargs = (leading, last) if isinstance(last, dict) else (given, {})
    call = inspect.signature(FORMULAS[name]).bind(*args, **kwargs).arguments
    return call | {n: new(call.get(n)) if callable(new) else new for n, new in changes.items()}


def run(name, call):
    return FORMULAS[name](**call)


def narrower(size):
    return lambda x: x[..., :size]


def shorter(x):
    return x[1:]


half, long = torch.Tensor.half, torch.Tensor.long
_PACKED = {"block_table": None, "key": noise(27, 2, 128), "value": noise(27, 2, 128)}
_KV = ("key", "value")
# The operator, words of the rule, and changes to the lawful call that break it.
REFUSED = [
    ("npu_rms_norm", "x and gamma have one type", {"gamma": half}),
    ("npu_gemma_rms_norm", "ends in gamma's shape", {"gamma": shorter}),
    ("npu_add_rms_norm", "has the residual's shape", {"x2": shorter}),
    ("npu_add_rms_norm_bias", "the bias has the weight's shape", {"beta": half}),
    ("npu_swiglu", "x is contiguous", {"self": narrower(16)}),
    ("npu_mrope", "positions are in the table", {"positions": ints(5, 0, 0)}),
    ("npu_mrope", "positions are int32 or int64", {"positions": half}),
    ("npu_mrope", 'the mode is "half" or', {"rotary_mode": "interleaved"}),
    ("npu_top_k_top_p", "k is at least 1", {"k": ints(0, 1)}),
    ("npu_top_k_top_p", "p or k is given", {"k": None}),
    (GROUPED, "all float16 or all bfloat16", {"query": half}),
    (GROUPED, "the sparse mode is at most 4", {"sparse_mode": 5}),
    (GROUPED, "has the mask of 2,048 by 2,048", {"atten_mask": None}),
    (GROUPED, "hides the upper triangle", {"atten_mask": torch.t}),
    (GROUPED, "packed queries are", {"query": lambda x: x[None]}),
    (GROUPED, "both kinds of length are given", {"actual_seq_lengths": None}),
    (GROUPED, "each sequence has both lengths", {"actual_seq_lengths_kv": [20]}),
    (GROUPED, "the last query length is the number of rows", {"actual_seq_lengths": [2, 4]}),
    (GROUPED, "cumulative lengths never fall", {"actual_seq_lengths": [6, 5]}),
    (GROUPED, "the last KV length is the number of packed keys", _PACKED),
    (GROUPED, "the block size is a multiple of 16", {"block_size": 8}),
    (GROUPED, "a cache has the given block size", {"block_size": 32}),
    (GROUPED, "or has a dimension of heads", {"key": lambda x: x[0]}),
    (GROUPED, "the block table is int32", {"block_table": long}),
    (GROUPED, "with a row for each sequence", {"block_table": shorter}),
    (GROUPED, "each KV length lies within its row", {"actual_seq_lengths_kv": [33, 7]}),
    (GROUPED, "block ids are in the cache", {"actual_seq_lengths_kv": [20, 17]}),
    (GROUPED, "the given head counts are true", {"num_heads": 2}),
    (GROUPED, "64 to a KV head", {"query": noise(5, 130, 128), "num_heads": 130}),
    (GROUPED, "keys have the query's head size", {"query": narrower(64)}),
    (GROUPED, "plain heads are a multiple of 16", {"value": narrower(128)}),
    (LATENT, "both rotary parts are given", {"key_rope": None}),
    (LATENT, "rotary parts are 64 wide", {"query_rope": narrower(32)}),
    (LATENT, "the head size is 128 or 512", dict.fromkeys(("query", *_KV), narrower(256))),
    (
        LATENT,
        "a latent has one head, for a power of two",
        {"query": noise(5, 3, 512), "query_rope": noise(5, 3, 64), "num_query_heads": 3},
    ),
    (LATENT, "no spare row in the table", {"block_table": lambda x: x.repeat(2, 1)}),
    (f"{GROUPED}.out", "the workspace is as large", {"workspace": ints(0), "out": []}),
    (f"{GROUPED}.out", "an output has its result's shape", {"out": [noise(4, 4, 128), noise(1)]}),
    ("npu_scatter_pa_kv_cache", "rows and caches have one type", {"key": half}),
    ("npu_scatter_pa_kv_cache", "rows are [tokens, heads, size]", {"key": lambda x: x[0]}),
    ("npu_scatter_pa_kv_cache", "each block are contiguous", {"key": narrower(4)}),
    ("npu_scatter_pa_kv_cache", "slots are int32 or int64, one a row", {"slot_mapping": shorter}),
    ("npu_scatter_pa_kv_cache", "slots are in the cache", {"slot_mapping": ints(0, 1, 64)}),
    ("npu_scatter_pa_kv_cache", "no slot is written twice", {"slot_mapping": ints(17, 17, 0)}),
    ("npu_scatter_pa_kv_cache", "a row has the shape of a slot", {"key": noise(3, 1, 8)}),
    ("npu_gather_pa_kv_cache", "and a row for each token", {"key": shorter}),
    ("npu_interleave_rope", "x is [batch, heads, rows, 64]", {"x": narrower(32)}),
    ("npu_interleave_rope", "angles are [batch, 1, rows, 64]", {"cos": shorter, "sin": shorter}),
    ("npu_kv_rmsnorm_rope_cache", "a row is a latent of 512", {"kv": narrower(512)}),
    ("npu_kv_rmsnorm_rope_cache", "slots are int64", {"index": ints(17, 0)}),
    ("npu_transpose_batchmatmul", "only rows and batch change places", {"perm_y": (0, 1, 2)}),
    ("npu_transpose_batchmatmul", "the input and the weight have one type", {"weight": half}),
    ("npu_transpose_batchmatmul", "the weight is [batch, inputs, outputs]", {"weight": shorter}),
    ("npu_transpose_batchmatmul", "are multiples of 16", {"weight": narrower(8)}),
    ("npu_transpose_batchmatmul", "no stride reaches", {"weight": torch.empty(2, 16, 2**16)}),
    ("npu_attention_update", "1 to 16 pairs", dict.fromkeys(("lse", "local_out"), lambda x: 9 * x)),
    ("npu_attention_update", "the log-sum-exps are float32", {"lse": list(noise(2, 3).half())}),
    ("npu_attention_update", "8 to 512 in eights", {"local_out": list(noise(2, 3, 4))}),
    ("npu_attention_update", "the type of update is 0 or 1", {"update_type": 2}),
    (INDEXER, "at most 64 heads, of size 128", {"query": narrower(64)}),
    (INDEXER, "each head of each row has a weight", {"weights": shorter}),
    (INDEXER, "it selects up to 2,048 keys", {"sparse_count": 2049}),
    (INDEXER, "the sparse mode is 0 or 3", {"sparse_mode": 4}),
    (INDEXER, "the cache is [blocks, a multiple of 16", {"key": noise(8, 8, 1, 128)}),
    (INDEXER, "the lengths are int32", {"actual_seq_lengths_key": long}),
    (INDEXER, "and one row of the block table", {"actual_seq_lengths_query": shorter}),
    (SPARSE, "the keys are also the values", {"value": torch.clone}),
    (SPARSE, "latents are 512 wide", {"query": narrower(256)}),
    (SPARSE, "are a power of two", {"query": noise(5, 3, 512), "query_rope": noise(5, 3, 64)}),
    (SPARSE, "indices are int32, [rows, 1, count]", {"sparse_indices": shorter}),
    (SPARSE, "valid indices come first", {"sparse_indices": lambda x: x.flip(2)}),
    (SPARSE, "end within the rows", {"actual_seq_lengths_query": ints(4, 8)}),
    ("npu_scatter_nd_update_", "updates have the target's type", {"updates": half}),
    ("npu_scatter_nd_update_", "each index has an update", {"updates": shorter}),
    ("npu_scatter_nd_update_sk", "indices are in range", {"indices": lambda x: x + 2}),
    ("npu_moe_gating_top_k", "each mode is 0 or 1", {"norm_type": 2}),
    ("npu_moe_gating_top_k", "groups of more than 2 experts", {"group_count": 8}),
    ("npu_moe_init_routing_v2", "each id is an expert's", {"expert_num": 3}),
    ("npu_grouped_matmul", "to at most the number of rows", {"group_list": lambda x: x + 1}),
    ("npu_grouped_matmul", "as many inputs as a weight", {"x": [noise(6, 32)]}),
    ("npu_moe_token_unpermute", "rows and weights are floats", {"probs": long}),
    ("npu_moe_token_unpermute", "each weight has an int32 place", {"sorted_indices": long}),
    ("npu_moe_token_unpermute", "no place that is read is", {"sorted_indices": lambda x: x - 1}),
    ("causal_conv1d_fn", "the weight is [2 to 4 taps", {"weight": noise(5, 16)}),
    ("causal_conv1d_fn", "width is a multiple of 16", dict.fromkeys(("x", "weight"), narrower(8))),
    ("causal_conv1d_fn", "at least the taps less one", {"conv_states": noise(4, 2, 16)}),
    ("causal_conv1d_fn", "each sequence has a start and a slot", {"cache_indices": shorter}),
    ("causal_conv1d_fn", "slots are among the states", {"cache_indices": ints(4, 1)}),
    ("causal_conv1d_fn", "the activation is SiLU or none", {"activation": "gelu"}),
    ("causal_conv1d_update", "drafts go with 4 taps", {"weight": shorter}),
    ("causal_conv1d_update", "no sequence exceeds", {"max_query_len": 2}),
    (DECODE_RULE, "queries, keys and values are bfloat16", dict.fromkeys(("query", *_KV), half)),
    (DECODE_RULE, "rows are [tokens, heads, 128]", {"value": narrower(64)}),
    (DECODE_RULE, "value heads share the key heads", {"value": noise(5, 3, 128)}),
    (DECODE_RULE, "has a decay and a strength", {"beta": shorter}),
    (DECODE_RULE, "states are [slots, heads, values, keys]", {"state": half}),
    (DECODE_RULE, "a raw decay comes with its float32 terms", {"use_gate_in_kernel": True}),
    (DECODE_RULE, "a finished decay is float32", {"g": half}),
    (DECODE_RULE, "accepted counts are int32", {"num_accepted_tokens": long}),
    (DECODE_RULE, "each request has an accepted count", {"num_accepted_tokens": shorter}),
    (DECODE_RULE, "each row, old or new, has a slot", {"ssm_state_indices": narrower(3)}),
    (DECODE_RULE, "slots are among the states", {"state": shorter}),
    (PREFILL_RULE, "packed sequences make one batch", {"layout": "TND"}),
    (PREFILL_RULE, "each sequence has rows and a state", {"cu_seqlens": (0, 71, 71)}),
    (PREFILL_RULE, "the chunks' indices agree", {"cu_seqlens": (0, 64, 71)}),
]


@pytest.mark.parametrize(("name", "rule", "changes"), REFUSED, ids=[case[1] for case in REFUSED])
def test_a_call_that_breaks_a_rule_is_refused(name, rule, changes):
    name, _, form = name.partition(".")
    with pytest.raises(ContractError) as refusal:
        (FORMULAS[name].out if form else FORMULAS[name])(**arguments(name, **changes))
    assert rule in str(refusal.value)


def test_every_operator_has_a_call_here_and_every_rule_is_broken():
    assert CALLS.keys() == {name for name in FORMULAS if not name.endswith("_workspace")}
    rules = {
        node.args[1].value
        for path in Path(operators.__file__).parent.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "require"
    }
    assert len(rules) > 50
    assert not [rule for rule in rules if not any(words in rule for _, words, _ in REFUSED)]


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        (GROUPED, {"input_layout": "BSH"}),
        (GROUPED, {"sparse_mode": 0}),
        (GROUPED, {"antiquant_scale": noise(2)}),
        (SPARSE, {"sparse_block_size": 2}),
        ("npu_scatter_pa_kv_cache", {"cache_mode": "PA_NZ"}),
        ("npu_moe_init_routing_v2", {"quant_mode": 1}),
        ("npu_moe_init_routing_v2", {"active_num": 2}),
        (PREFILL_RULE, {"use_exp2": True}),
    ],
)
def test_an_option_without_a_formula_is_not_ignored(name, changes):
    with pytest.raises(NotImplementedError):
        run(name, arguments(name, **changes))


def test_no_formula_swallows_an_unknown_keyword():
    for name, formula in FORMULAS.items():
        call = arguments(name if name in CALLS else name[1:].removesuffix("_get_max_workspace"))
        with pytest.raises(TypeError, match="learnable_sink"):
            formula(**call, learnable_sink=None)


def _published_schemas():
    """Returns those of torch-npu's table, and those that vllm-ascend's extension registers."""
    entries = (entry["func"] for entry in vendor.operator_table()["custom"])
    schemas = {text.partition("(")[0]: text for text in entries}
    (extension,) = vendor.vllm_ascend_folder().glob("vllm_ascend/vllm_ascend_C*.so")
    binary = extension.read_bytes()
    own = {name: re.search(rf"{name}\(Tensor[^\0]*".encode(), binary) for name in C_ASCEND}
    # The warm-up belongs to another library of Huawei's, whose schemas the table lacks.
    names = TORCH_NPU.keys() - {"_npu_matmul_add_fp32"}
    return {name: schemas[name] for name in names} | {n: m[0].decode() for n, m in own.items()}


def test_parameters_have_the_published_names_order_and_defaults():
    for name, text in _published_schemas().items():
        published = {each.name: each for each in torch._C.parse_schema(text).arguments}
        own = inspect.signature(FORMULAS[name]).parameters
        leading = [n for n, each in own.items() if each.kind != each.KEYWORD_ONLY]
        assert leading == list(published)[: len(leading)], name
        assert own.keys() >= {n for n, each in published.items() if not each.has_default_value()}
        for parameter in own.values():
            theirs = published[parameter.name]
            default = theirs.default_value if theirs.has_default_value() else parameter.empty
            assert parameter.default == (() if default == [] else default), (name, parameter)
            assert (parameter.kind == parameter.KEYWORD_ONLY) == theirs.kwarg_only, (
                name,
                parameter,
            )


@pytest.mark.parametrize("name", CALLS)
def test_bfloat16_gives_float32s_results_and_effects(name):
    always_wide = ("g", "state", "initial_state", "lse", "c")
    wide, narrow, seen = arguments(name), arguments(name), {}

    def halved(x):  # Two arguments that are one tensor stay one.
        is_float = isinstance(x, torch.Tensor) and x.is_floating_point()
        return seen.setdefault(id(x), x.bfloat16()) if is_float else x

    tree_map = torch.utils._pytree.tree_map
    narrow = {n: x if n in always_wide else tree_map(halved, x) for n, x in narrow.items()}
    found, expected = (
        [x for x in torch.utils._pytree.tree_leaves((run(name, call), call)) if torch.is_tensor(x)]
        for call in (narrow, wide)
    )
    assert any(x.dtype == torch.bfloat16 for x in found)
    for ours, theirs in zip(found, expected, strict=True):
        if ours is not theirs:
            assert_close(ours, theirs, check_dtype=False, equal_nan=True, atol=0.03, rtol=0.02)


def attention(query, keys, values, scale, visible):
    """Takes [rows or keys, heads, size]."""
    by_head = (each.transpose(0, 1) for each in (query, keys, values))
    output = scaled_dot_product_attention(*by_head, visible, scale=scale, enable_gqa=True)
    return output.transpose(0, 1)


def causal(request):
    rows, keys = ROWS[request].stop - ROWS[request].start, KV_LENS[request]
    return torch.ones(rows, keys, dtype=torch.bool).tril(keys - rows)


@pytest.mark.parametrize(
    ("changes", "visible"),
    [
        ({}, causal),
        ({"sparse_mode": 0, "atten_mask": None}, lambda request: None),
        (
            {"sparse_mode": 4, "pre_tokens": 2, "next_tokens": 0},
            lambda request: causal(request) & (causal(request).flip(1).cumsum(1).flip(1) <= 3),
        ),
    ],
    ids=["causal", "whole", "band"],
)
def test_grouped_attention_is_torchs(changes, visible):
    call = arguments(GROUPED, **changes)
    output = torch.empty(5, 4, 128)
    FORMULAS[GROUPED].out(**call, out=[output, torch.empty(1)])
    for request, rows in enumerate(ROWS):
        stored = (tokens_of(call[name], request).unflatten(1, (2, -1)) for name in _KV)
        assert_close(output[rows], attention(call["query"][rows], *stored, 0.1, visible(request)))


@pytest.mark.parametrize("name", [LATENT, SPARSE])
def test_latent_attention_is_torchs(name):
    call = arguments(name)
    output, caches = run(name, call)[0], [call["key"], call["key_rope"]]
    if name == LATENT:
        output, caches = output.transpose(0, 1), [cache.transpose(1, 2) for cache in caches]
    for request, rows in enumerate(ROWS):
        visible, keys = causal(request), tokens_of(torch.cat(caches, dim=-1), request)
        if name == SPARSE:
            visible &= (call["sparse_indices"][rows].mT == torch.arange(len(keys))).any(dim=1)
        query = torch.cat([call["query"], call["query_rope"]], dim=-1)[rows]
        assert_close(output[rows], attention(query, keys, keys[..., :512], 0.05, visible))


def test_attention_over_parts_of_the_keys_merges_into_that_over_all():
    query, keys, values = noise(3, 3, 4, 128)
    options = {"input_layout": "TND", "num_heads": 4, "softmax_lse_flag": True, "scale": 0.1}
    options["actual_seq_lengths"] = [3]
    parts = [
        FORMULAS[GROUPED](query, k, v, actual_seq_lengths_kv=[len(k)], **options)
        for k, v in zip(keys.split([2, 0, 1]), values.split([2, 0, 1]), strict=True)
    ]
    outputs, totals = [out.flatten(0, 1) for out, _ in parts], [lse.flatten() for _, lse in parts]
    merged, _ = FORMULAS["npu_attention_update"](totals, outputs, 0)
    assert_close(merged, attention(query, keys, values, 0.1, None).flatten(0, 1))


def test_a_hidden_nan_reaches_dense_attention_but_not_sparse():
    dense, sparse = arguments(GROUPED), arguments(SPARSE)
    dense["value"][1, 3] = sparse["key"][1, 3] = torch.nan  # the first request's last token
    assert run(GROUPED, dense)[0].isnan().flatten(1).all(dim=1).tolist() == [1, 1, 1, 0, 0]
    assert run(SPARSE, sparse)[0].isnan().flatten(1).all(dim=1).tolist() == [0, 0, 1, 0, 0]


def test_the_indexer_selects_each_rows_best_visible_keys():
    chosen, _ = run(INDEXER, call := arguments(INDEXER))
    for row, (request, seen) in enumerate([(0, 18), (0, 19), (0, 20), (1, 6), (1, 7)]):
        keys = tokens_of(call["key"], request)[:seen, 0]
        scores = [float(call["weights"][row] @ (call["query"][row] @ key).relu()) for key in keys]
        best = sorted(range(seen), key=scores.__getitem__, reverse=True)
        assert chosen[row, 0].tolist() == [*best, -1, -1][:8]


def test_what_an_npu_leaves_unwritten_is_poison():
    short = {"actual_seq_lengths_query": ints(3, 4)}
    assert run(INDEXER, arguments(INDEXER, **short))[0][4].min() > 10**6
    for name, changes, pick in [
        (SPARSE, short, lambda out: out[0]),
        (DECODE_RULE, {"actual_seq_lengths": ints(0, 3, 1)}, lambda out: out),
        ("causal_conv1d_fn", {"cache_indices": ints(2, 0)}, lambda out: out),
        ("npu_grouped_matmul", {"group_list": torch.tensor([4, 1])}, lambda out: out[0]),
        ("npu_moe_init_routing_v2", {"active_expert_range": [0, 2]}, lambda out: out[0]),
    ]:
        output = pick(run(name, arguments(name, **changes)))
        assert output[0].isfinite().all() and output[-1].isnan().all(), name


def test_caches_are_written_at_their_slots_and_padding_nowhere():
    call, before = arguments("npu_scatter_pa_kv_cache"), arguments("npu_scatter_pa_kv_cache")
    run("npu_scatter_pa_kv_cache", call)
    for name in _KV:
        before[f"{name}_cache"].flatten(0, 1)[[17, 63]] = call[name][[0, 2]]
        assert call[f"{name}_cache"].equal(before[f"{name}_cache"])
    call, before = arguments("npu_scatter_nd_update_"), arguments("npu_scatter_nd_update_")
    before["self"][[4, 1]] = call["updates"][[0, 2]]
    assert run("npu_scatter_nd_update_", call).equal(before["self"])
    run("npu_gather_pa_kv_cache", call := arguments("npu_gather_pa_kv_cache"))
    assert call["value"].equal(torch.cat([call["value_cache"][1, :4], call["value_cache"][2, :7]]))


def test_a_latent_is_cached_normed_and_its_rotary_part_turned():
    call = arguments("npu_kv_rmsnorm_rope_cache")
    ropes, latents, *_ = run("npu_kv_rmsnorm_rope_cache", call)
    latent, pairs = call["kv"][0].flatten().split(512)
    angle = torch.complex(*(call[name][0].flatten()[:32] for name in ("cos", "sin")))
    turned = torch.view_as_complex(pairs.view(32, 2)) * angle
    assert_close(ropes[1, 1, 0], torch.cat([turned.real, turned.imag]))
    assert_close(latents[1, 1, 0], rms_norm(latent, [512], call["gamma"], 1e-5))


def test_two_ranks_experts_add_up_to_transformers_layer():
    from transformers import DeepseekV3Config
    from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter

    call = arguments("npu_moe_gating_top_k")
    sizes = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
    router = DeepseekV3TopkRouter(DeepseekV3Config(hidden_size=16, **sizes)).requires_grad_(False)
    router.load_state_dict({"weight": torch.eye(16), "e_score_correction_bias": call["bias"]})
    x, matrices = call["x"], noise(16, 16, 16)
    _, weights, ids = router(x)
    expected = torch.einsum("tk,ti,tkio->to", weights, x, matrices[ids])

    weights, ids, _ = run("npu_moe_gating_top_k", call)
    total = 0
    for rank, own in enumerate(matrices.chunk(2)):  # as vllm-ascend's dispatcher calls them
        routing = {"x": x, "expert_idx": ids, "expert_num": 16}
        routing["active_expert_range"] = [8 * rank, 8 * rank + 8]
        name = "npu_moe_init_routing_v2"
        rows, places, counts, _ = run(name, arguments(name, **routing))
        name = "npu_grouped_matmul"
        (rows,) = run(name, arguments(name, x=[rows], weight=[own], group_list=counts))
        total += FORMULAS["npu_moe_token_unpermute"](
            rows, places.abs(), weights * (ids // 8 == rank)
        )
    assert_close(total, expected)


def test_convolving_in_steps_with_rejected_drafts_is_convolving_the_text():
    torch.manual_seed(0)
    text, weight, states = noise(12, 16), noise(4, 16), noise(2, 6, 16)
    expected = silu(conv1d(text.T, weight.T[:, None], padding=3, groups=16)).T
    for rows in (slice(0, 2), slice(2, 4)):
        starts, resumes = ints(0, 2), ints(rows.start > 0)
        output = FORMULAS["causal_conv1d_fn"](
            text[rows], weight, None, states, starts, ints(1), resumes
        )
        assert_close(output, expected[rows])
    done, last = 4, 1
    for rows, accepted in [(4, 4), (1, 1), (4, 2), (2, 1)]:
        x = torch.cat([text[done : done + accepted], noise(rows - accepted, 16)])
        lists = ints(1), ints(last), ints(0, rows)
        output = FORMULAS["causal_conv1d_update"](x, states, weight, None, "silu", *lists, 4)
        assert_close(output[:accepted], expected[done : done + accepted])
        done, last = done + accepted, accepted


def delta_rule(inputs, rows, state, **options):
    """Returns transformers' outputs and last state, whose keys come before its values."""
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule

    query, key, *others = (each[None, rows] for each in inputs)
    query, key = (each.repeat_interleave(2, dim=2) for each in (query, key))
    options |= {"initial_state": state[None].mT.clone(), "output_final_state": True}
    output, state = torch_recurrent_gated_delta_rule(query, key, *others, **options)
    return output[0], state[0].mT


@pytest.mark.parametrize("is_fused", [False, True])
def test_the_rule_for_decoding_goes_on_from_the_last_accepted_row(is_fused):
    call, before = arguments(DECODE_RULE), arguments(DECODE_RULE)["state"]
    inputs = [call[name] for name in ("query", "key", "value", "g", "beta")]
    if is_fused:
        call |= {f"use_{n}_in_kernel": True for n in ("qk_l2norm", "gate", "beta_sigmoid")}
        call |= {"A_log": noise(4), "dt_bias": noise(4), "key": 3 * call["key"]}
        decay = -call["A_log"].exp() * (call["g"] + call["dt_bias"]).exp().log1p()
        inputs[3:] = decay, call["beta"].sigmoid()
    output = run(DECODE_RULE, call)
    # The second request accepted four tokens, and now has only two rows.
    for rows, first, slots in zip(ROWS, (2, 5), ([1, 2, 3], [8, 7]), strict=True):
        for end, slot in enumerate(slots, rows.start + 1):
            so_far = slice(rows.start, end)
            expected = delta_rule(inputs, so_far, before[first], use_qk_l2norm_in_kernel=is_fused)
            assert_close((output[so_far], call["state"][slot]), expected)
    assert call["state"][[0, 4, 5, 6]].equal(before[[0, 4, 5, 6]])


def test_the_older_rule_gives_up_where_more_was_accepted_than_there_are_rows(monkeypatch):
    expected = run(DECODE_RULE, arguments(DECODE_RULE))
    monkeypatch.setenv(recurrent.KERNEL_VARIABLE, "older")
    output = run(DECODE_RULE, call := arguments(DECODE_RULE))
    assert output[:3].equal(expected[:3]) and output[3:].isnan().all()
    assert call["state"][5:].equal(arguments(DECODE_RULE)["state"][5:])


@pytest.mark.parametrize("layout", ["BSND", "BNSD"])
def test_the_rule_for_prefill_is_transformers(layout):
    call = arguments(PREFILL_RULE, layout=layout, use_qk_l2norm_in_kernel=True)
    inputs = [call[name][0] for name in ("q", "k", "v", "g", "beta")]
    if layout == "BNSD":
        call |= {name: call[name].transpose(1, 2) for name in "qkv"}
    output, states = run(PREFILL_RULE, call)
    for index, rows in enumerate([slice(0, 70), slice(70, 71)]):
        start = call["initial_state"][index]
        expected = delta_rule(inputs, rows, start, use_qk_l2norm_in_kernel=True)
        assert_close((output[0, rows], states[index]), expected)
