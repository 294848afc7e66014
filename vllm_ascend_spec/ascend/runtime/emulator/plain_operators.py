"""Says where an Atlas A2 or A3 runs each of torch's own operators, according to CANN's source.

Depending on its dtype, an operator runs on the fast vector cores or on the slow AICPU. Some forms
of call are refused whatever their dtype.

Each entry cites its source. A bare path is a folder of hicann/ops-math at c4193324, and a path
after `nn:` is a folder of hicann/ops-nn at e5c3fa93. The op_api in that folder lists the dtypes
that get the vector cores. A file after `plugin:` is in Ascend/op-plugin at 517f2e7d.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# The letter of each dtype in the table below.
_CODES = {
    torch.bool: "b",
    torch.uint8: "u",
    torch.int32: "i",
    torch.int64: "l",
    torch.float32: "f",
    torch.float16: "h",
    torch.bfloat16: "h",
}


class Support(NamedTuple):
    """Where an operator runs for each dtype. A dtype in neither field has not been looked up."""

    source: str
    fast: str = ""  # the letters of the dtypes that run on the vector cores
    slow: str = ""  # the letters of those that run on the AICPU


# A key lists the names of the operators that share an entry.
_SUPPORT_TABLE = {
    "abs": Support("math/abs", "fh"),
    "add": Support("math/add", "ilfh"),
    "all": Support("math/reduce_all", "b"),
    "amax": Support("math/reduce_max", "ilfh"),
    "amin": Support("math/reduce_min", "ilfh"),
    "and iand bitwise_and": Support("math/bitwise_and", "bil"),
    "any": Support("math/reduce_any", "b"),
    "arange": Support("math/range", "il"),
    "argmax": Support("math/arg_max_v2", "fh"),
    "bitwise_not": Support("math/invert", "b", "il"),
    "bmm matmul einsum": Support("nn:matmul/batch_mat_mul_v3", "fh"),  # torch lowers einsum to bmm
    "cat": Support("conversion/concat_d", "bilfh"),
    "clamp clamp_min clamp_max": Support("conversion/clip_by_value_v2", "ilf"),
    "clone contiguous flatten reshape": Support("conversion/contiguous", "builfh"),
    "copy to to_copy": Support("math/cast", "builfh"),
    "cumsum": Support("math/cumsum", "f", "bil"),  # torch sums integers in int64
    "div": Support("math/real_div", "f"),
    "embedding": Support("nn:index/embedding", "fh"),
    "eq": Support("math/equal", "builfh"),
    "erf": Support("math/erf", "fh"),
    "exp": Support("math/exp", "f"),
    "fill full new_full scalar_tensor": Support("conversion/fill", "bilfh", "u"),
    "floor_divide": Support("math/floor_div", "il"),
    "gather": Support("nn:index/gather_elements", "ilfh", "b"),  # int64 only while it is small
    "gt ge": Support("math/greater", "ilfh"),
    "index": Support("nn:index/index", "builfh"),
    "index_add": Support("nn:index/inplace_scatter_add", "i", "l"),
    "index_copy": Support("nn:index/scatter_update", "ilfh", "bu"),
    "index_put": Support("nn:index/index_put_v2", "bilfh"),  # int64 only up to 100 indices
    "index_select": Support("nn:index/gather_v3", "builfh"),
    "layer_norm native_layer_norm": Support("nn:norm/layer_norm_v4", "f"),
    "linear": Support("nn:matmul/mat_mul_v3", "fh"),
    "log": Support("math/log", "f"),
    "log1p": Support("math/log1p", "f"),
    "log_softmax": Support("nn:activation/log_softmax_v2", "f"),
    "logsumexp": Support("math/reduce_log_sum_exp", "f"),
    "lshift ilshift bitwise_left_shift": Support("math/left_shift", slow="uil"),
    "lt le": Support("math/less", "ilfh"),
    "masked_fill": Support("conversion/masked_fill", "bifh", "l"),
    "max": Support("math/arg_max_with_value", "fh"),
    "maximum": Support("math/maximum", "ilf"),
    "minimum": Support("math/minimum", "ilf"),
    "mul": Support("math/mul", "bilfh"),
    "nan_to_num": Support("math/nan_to_num", "fh"),
    "ne isnan": Support("math/not_equal", "builfh"),
    "neg": Support("math/neg", "ilf"),
    "ones ones_like new_ones": Support("math/ones_like", "buifh", "l"),
    "or ior bitwise_or": Support("math/bitwise_or", "bil"),
    "pad constant_pad_nd": Support("conversion/pad_v3", "ifh", "ul"),
    "reciprocal": Support("math/reciprocal", "f"),
    "remainder": Support("math/floor_mod", "l"),
    "repeat": Support("math/tile", "bilfh"),
    "repeat_interleave": Support("nn:index/repeat_interleave", "il"),
    "roll": Support("conversion/roll", "f"),
    "rshift irshift bitwise_right_shift": Support("math/right_shift", slow="uil"),
    "rsqrt": Support("math/rsqrt", "fh"),
    "scatter scatter_add": Support("nn:index/scatter_elements_v2", "if", "l"),
    "searchsorted bucketize": Support("math/search_sorted", slow="il"),
    "sigmoid": Support("nn:activation/sigmoid", "fh"),
    "softmax": Support("nn:activation/softmax_v2", "f"),
    "sort argsort": Support("math/sort", "f", "uil"),
    "stack": Support("conversion/pack", "bilfh"),
    "sub rsub diff": Support("math/sub", "ilfh"),
    "sum": Support("math/reduce_sum", "bilf"),
    "tanh": Support("math/tanh", "f"),
    "topk": Support("math/topk", "fh", "uil"),
    "triu": Support("conversion/triu", "b"),
    "where": Support("math/select", "bilfh"),
    "xor ixor bitwise_xor": Support("math/bitwise_xor", "bil"),
    "zero zeros zeros_like new_zeros": Support("math/zero_op", "builfh"),
}
_SUPPORT_BY_NAME = {
    name: support for names, support in _SUPPORT_TABLE.items() for name in names.split()
}
# The (operator, dtype) pairs that this process has launched and that the table does not cover.
unlisted: set[tuple[str, torch.dtype]] = set()


def _indices(args: Sequence[Any]) -> list[Tensor]:
    return [index for index in args[1] if index is not None]


def _indices_differ(args: Sequence[Any], kwargs: Any) -> bool:
    """Whether the index tensors differ in shape, or have a `:` between them."""
    layout = "".join(":" if index is None else "i" for index in args[1]).strip(":")
    return ":" in layout or len({index.shape for index in _indices(args)}) > 1


def _rounds_the_bound(args: Sequence[Any], kwargs: Any) -> bool:
    """Whether a comparison's float bound is infinite, or is rounded in the tensor's dtype."""
    values, bound = args
    inexact = isinstance(bound, float) and values.is_floating_point()
    return inexact and not abs(torch.tensor(bound, dtype=values.dtype).item() - bound) <= 1.2e-7


def _is_int32(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.int32


_SHAPE = "the result's shape depends on the data, so the host would wait (plugin:AdvancedIndex.cpp)"
_AICPU = "it runs on Ascend's slow AICPU"
_INEXACT = "int32 goes through float32, and is wrong above 2^24"

_Condition = Callable[[Sequence[Any], Any], Any]  # takes a call's `args` and `kwargs`

# Forms of call that are refused for every dtype: the operators, the condition, and the reason.
_REFUSED_FORMS: list[tuple[str, _Condition, str]] = [
    (
        "nonzero masked_select unique2 unique_consecutive bincount",
        lambda args, kwargs: True,
        _SHAPE,
    ),
    (
        "index index_put",
        lambda args, kwargs: any(i.dtype == torch.bool for i in _indices(args)),
        _SHAPE,
    ),
    (
        "repeat_interleave",
        lambda args, kwargs: (
            len(args) < 2 or (isinstance(args[1], Tensor) and not kwargs.get("output_size"))
        ),
        _SHAPE,
    ),
    ("index index_put", _indices_differ, f"with unlike or parted indices {_AICPU}"),
    (
        "index index_put index_select index_copy index_add",
        lambda args, kwargs: not args[0].is_contiguous(),
        "it first copies all of a strided view, and not just the rows that it needs",
    ),
    (
        "index_fill",
        lambda args, kwargs: True,
        "it rewrites the whole tensor (nn:index/index_fill_d)",
    ),
    (
        "scatter_reduce",
        lambda args, kwargs: (args[0].dtype, args[4]) != (torch.float32, "sum"),
        "all but a float32 sum goes to the host and back (plugin:ScatterReduceKernelNpuOpApi.cpp)",
    ),
    ("gt ge", _rounds_the_bound, f"with an infinite or rounded bound, in float64, {_AICPU}"),
    (
        "add",
        lambda args, kwargs: _is_int32(args[0]) and kwargs.get("alpha", 1) != 1,
        f"with alpha, {_INEXACT}",
    ),
    ("floor_divide", lambda args, kwargs: all(map(_is_int32, args)), f"by a tensor, {_INEXACT}"),
    ("remainder", lambda args, kwargs: _is_int32(args[0]), _INEXACT),
    (
        "gelu",
        lambda args, kwargs: kwargs.get("approximate") != "tanh",
        "it is always the tanh form (plugin:GeluOutKernelNpuOpApi.cpp)",
    ),
]
_REFUSED_FORMS_BY_NAME: dict[str, list[tuple[_Condition, str]]] = {}
for _names, _condition, _why in _REFUSED_FORMS:
    for _name in _names.split():
        _REFUSED_FORMS_BY_NAME.setdefault(_name, []).append((_condition, _why))


def objection(name: str, dtype: torch.dtype, args: Sequence[Any], kwargs: Any) -> str | None:
    """Returns the reason why a step must not make this launch, as a clause, or else None.

    `dtype` is the type that the operator computes in. A launch that the tables do not cover is
    allowed, and is added to `unlisted`.
    """
    name = name.strip("_")
    support = _SUPPORT_BY_NAME.get(name)
    why = next(
        (why for applies, why in _REFUSED_FORMS_BY_NAME.get(name, ()) if applies(args, kwargs)),
        None,
    )
    if dtype == torch.float64:
        return "Ascend has no float64"
    if support is None or _CODES.get(dtype, "?") not in support.fast + support.slow:
        if why is None:
            unlisted.add((name, dtype))
    elif _CODES[dtype] in support.slow:
        why = f"on {dtype} {_AICPU}"
    # A reason with parentheses already cites its own source.
    return f"{why} ({support.source})" if why and support and "(" not in why else why
