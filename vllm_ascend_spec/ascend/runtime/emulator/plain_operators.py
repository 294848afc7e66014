"""Where an A2 or A3 runs each of torch's own operators, as CANN's source has it.

A source is a folder of hicann/ops-math at c4193324, or with `nn:` of hicann/ops-nn at e5c3fa93. Its
op_api lists the types that get the vector cores. `plugin:` is Ascend/op-plugin at 517f2e7d.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_CODES = {torch.bool: "b", torch.uint8: "u", torch.int32: "i", torch.int64: "l", torch.float32: "f"}
_CODES |= {torch.float16: "h", torch.bfloat16: "h"}


class Verdict(NamedTuple):
    source: str
    fast: str = ""  # the types on the vector cores, in the codes above
    slow: str = ""  # those on the control CPU


_VERDICTS = {
    "abs": Verdict("math/abs", "fh"),
    "add": Verdict("math/add", "ilfh"),
    "all": Verdict("math/reduce_all", "b"),
    "amax": Verdict("math/reduce_max", "ilfh"),
    "amin": Verdict("math/reduce_min", "ilfh"),
    "and iand bitwise_and": Verdict("math/bitwise_and", "bil"),
    "any": Verdict("math/reduce_any", "b"),
    "arange": Verdict("math/range", "il"),
    "argmax": Verdict("math/arg_max_v2", "fh"),
    "bitwise_not": Verdict("math/invert", "b", "il"),
    "bmm matmul": Verdict("nn:matmul/batch_mat_mul_v3", "fh"),
    "cat": Verdict("conversion/concat_d", "bilfh"),
    "clamp clamp_min clamp_max": Verdict("conversion/clip_by_value_v2", "ilf"),
    "clone contiguous flatten reshape": Verdict("conversion/contiguous", "builfh"),
    "copy to to_copy": Verdict("math/cast", "builfh"),
    "cumsum": Verdict("math/cumsum", "f", "bil"),  # torch sums integers in int64
    "div": Verdict("math/real_div", "f"),
    "embedding": Verdict("nn:index/embedding", "fh"),
    "eq": Verdict("math/equal", "builfh"),
    "erf": Verdict("math/erf", "fh"),
    "exp": Verdict("math/exp", "f"),
    "fill full new_full scalar_tensor": Verdict("conversion/fill", "bilfh", "u"),
    "floor_divide": Verdict("math/floor_div", "il"),
    "gather": Verdict("nn:index/gather_elements", "ilfh", "b"),  # int64 only while it is small
    "gt ge": Verdict("math/greater", "ilfh"),
    "index": Verdict("nn:index/index", "builfh"),
    "index_add": Verdict("nn:index/inplace_scatter_add", "i", "l"),
    "index_copy": Verdict("nn:index/scatter_update", "ilfh", "bu"),
    "index_put": Verdict("nn:index/index_put_v2", "bilfh"),  # int64 only up to 100 indices
    "index_select": Verdict("nn:index/gather_v3", "builfh"),
    "linear": Verdict("nn:matmul/mat_mul_v3", "fh"),
    "log": Verdict("math/log", "f"),
    "log1p": Verdict("math/log1p", "f"),
    "log_softmax": Verdict("nn:activation/log_softmax_v2", "f"),
    "logsumexp": Verdict("math/reduce_log_sum_exp", "f"),
    "lshift ilshift bitwise_left_shift": Verdict("math/left_shift", slow="uil"),
    "lt le": Verdict("math/less", "ilfh"),
    "masked_fill": Verdict("conversion/masked_fill", "bifh", "l"),
    "max": Verdict("math/arg_max_with_value", "fh"),
    "maximum": Verdict("math/maximum", "ilf"),
    "minimum": Verdict("math/minimum", "ilf"),
    "mul": Verdict("math/mul", "bilfh"),
    "nan_to_num": Verdict("math/nan_to_num", "fh"),
    "ne isnan": Verdict("math/not_equal", "builfh"),
    "neg": Verdict("math/neg", "ilf"),
    "ones ones_like new_ones": Verdict("math/ones_like", "buifh", "l"),
    "or ior bitwise_or": Verdict("math/bitwise_or", "bil"),
    "pad constant_pad_nd": Verdict("conversion/pad_v3", "ifh", "ul"),
    "reciprocal": Verdict("math/reciprocal", "f"),
    "remainder": Verdict("math/floor_mod", "l"),
    "repeat": Verdict("math/tile", "bilfh"),
    "repeat_interleave": Verdict("nn:index/repeat_interleave", "il"),
    "roll": Verdict("conversion/roll", "f"),
    "rshift irshift bitwise_right_shift": Verdict("math/right_shift", slow="uil"),
    "rsqrt": Verdict("math/rsqrt", "fh"),
    "scatter scatter_add": Verdict("nn:index/scatter_elements_v2", "if", "l"),
    "searchsorted bucketize": Verdict("math/search_sorted", slow="il"),
    "sigmoid": Verdict("nn:activation/sigmoid", "fh"),
    "softmax": Verdict("nn:activation/softmax_v2", "f"),
    "sort argsort": Verdict("math/sort", "f", "uil"),
    "stack": Verdict("conversion/pack", "bilfh"),
    "sub rsub diff": Verdict("math/sub", "ilfh"),
    "sum": Verdict("math/reduce_sum", "bilf"),
    "topk": Verdict("math/topk", "fh", "uil"),
    "triu": Verdict("conversion/triu", "b"),
    "where": Verdict("math/select", "bilfh"),
    "xor ixor bitwise_xor": Verdict("math/bitwise_xor", "bil"),
    "zero zeros zeros_like new_zeros": Verdict("math/zero_op", "builfh"),
}
VERDICTS = {name: verdict for names, verdict in _VERDICTS.items() for name in names.split()}
# What this process has launched with no verdict, as (operator, type).
unjudged: set[tuple[str, torch.dtype]] = set()


def _indices(args: Sequence[Any]) -> list[Tensor]:
    return [index for index in args[1] if index is not None]


def _indices_differ(args: Sequence[Any], kwargs: Any) -> bool:
    layout = "".join(":" if index is None else "i" for index in args[1]).strip(":")
    return ":" in layout or len({index.shape for index in _indices(args)}) > 1


def _rounds_the_bound(args: Sequence[Any], kwargs: Any) -> bool:
    values, bound = args
    inexact = isinstance(bound, float) and values.is_floating_point()
    return inexact and not abs(torch.tensor(bound, dtype=values.dtype).item() - bound) <= 1.2e-7


def _is_int32(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.int32


_SHAPE = "the result's shape depends on the data, so the host would wait (plugin:AdvancedIndex.cpp)"
_CONTROL_CPU = "it runs on Ascend's slow control CPU"
_INEXACT = "int32 goes through float32, and is wrong above 2^24"

# Operators, when they are refused whatever the verdict on their type, and why.
_FORMS: list[tuple[str, Callable[[Sequence[Any], Any], Any], str]] = [
    ("nonzero masked_select unique2 unique_consecutive bincount", lambda a, k: True, _SHAPE),
    ("index index_put", lambda a, k: any(i.dtype == torch.bool for i in _indices(a)), _SHAPE),
    (
        "repeat_interleave",
        lambda a, k: len(a) < 2 or (isinstance(a[1], Tensor) and not k.get("output_size")),
        _SHAPE,
    ),
    ("index index_put", _indices_differ, f"with unlike or parted indices {_CONTROL_CPU}"),
    (
        "index index_put index_select index_copy index_add",
        lambda a, k: not a[0].is_contiguous(),
        "it first copies all of a strided view, and not just the rows that it needs",
    ),
    ("index_fill", lambda a, k: True, "it rewrites the whole tensor (nn:index/index_fill_d)"),
    (
        "scatter_reduce",
        lambda a, k: (a[0].dtype, a[4]) != (torch.float32, "sum"),
        "all but a float32 sum goes to the host and back (plugin:ScatterReduceKernelNpuOpApi.cpp)",
    ),
    ("gt ge", _rounds_the_bound, f"with an infinite or rounded bound, in float64, {_CONTROL_CPU}"),
    ("add", lambda a, k: _is_int32(a[0]) and k.get("alpha", 1) != 1, f"with alpha, {_INEXACT}"),
    ("floor_divide", lambda a, k: all(map(_is_int32, a)), f"by a tensor, {_INEXACT}"),
    ("remainder", lambda a, k: _is_int32(a[0]), _INEXACT),
    (
        "gelu",
        lambda a, k: k.get("approximate") != "tanh",
        "it is always the tanh form (plugin:GeluOutKernelNpuOpApi.cpp)",
    ),
]
FORMS: dict[str, list[tuple[Callable[[Sequence[Any], Any], Any], str]]] = {}
for _names, _holds, _why in _FORMS:
    for _name in _names.split():
        FORMS.setdefault(_name, []).append((_holds, _why))


def objection(name: str, dtype: torch.dtype, args: Sequence[Any], kwargs: Any) -> str | None:
    """Why a step must not make this launch, as a clause. `dtype` is the type that it works on."""
    verdict = VERDICTS.get(name := name.strip("_"))
    why = next((why for holds, why in FORMS.get(name, ()) if holds(args, kwargs)), None)
    if dtype == torch.float64:
        return "Ascend has no float64"
    if verdict is None or _CODES.get(dtype, "?") not in verdict.fast + verdict.slow:
        if why is None:
            unjudged.add((name, dtype))
    elif _CODES[dtype] in verdict.slow:
        why = f"on {dtype} {_CONTROL_CPU}"
    return f"{why} ({verdict.source})" if why and verdict and "(" not in why else why
