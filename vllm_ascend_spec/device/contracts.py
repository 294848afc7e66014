"""What Ascend's operators demand of a call, each rule with its source.

Sources are pages under docs/zh/custom_APIs/torch_npu/ in Ascend/op-plugin at commit 517f2e7d.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from vllm_ascend_spec.device.base import (
    FIXED_MASK_SIZE,
    LARGEST_TOP_K,
    PACKED_HEAD_SIZE,
    Operators,
    SparseMode,
)

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
# Tests of equal output need float32, which Ascend's attention lacks. Only the host is exempt.
HOST_FLOAT32_EXEMPTION = torch.float32


class ContractError(RuntimeError):
    """A call that an NPU would refuse, get wrong, or stall on."""


@dataclass(frozen=True)
class Contract:
    rule: str
    holds: Callable[[Any], Any]  # takes the call's arguments by name
    section: str = "parameters"
    reads_values: bool = False  # would stall an NPU, so only the host checks it


def _same_type(*tensors: Tensor, among: tuple[torch.dtype, ...] = FLOATS) -> bool:
    return tensors[0].dtype in among and all(t.dtype == tensors[0].dtype for t in tensors)


def _contiguous(*tensors: Tensor) -> bool:
    return all(tensor.is_contiguous() for tensor in tensors)


def _within(tensor: Tensor, low: float, high: float) -> bool:
    return tensor.numel() == 0 or bool(low <= tensor.min() and tensor.max() <= high)


def _attention_types(call: Any) -> bool:
    allowed = (*HALVES, HOST_FLOAT32_EXEMPTION) if call.query.is_cpu else HALVES
    return _same_type(call.query, call.keys, call.values, among=allowed)


def _heads_fit(call: Any) -> bool:
    heads, size = call.query.shape[-2:]
    kv_heads, rest = divmod(call.keys.shape[-1], size)
    return not rest and heads <= 256 and heads % kv_heads == 0 and heads // kv_heads <= 64


def _query_lens_fit(call: Any) -> bool:
    lens = call.batch.query_lens
    if call.batch.layout == "BSND":
        return call.query.dim() == 4 and len(lens) == len(call.query) <= 65536 and (
            max(lens) <= call.query.shape[1]
        )  # fmt: skip
    rising = all(a <= b for a, b in pairwise([0, *lens]))
    return call.query.dim() == 3 and len(lens) <= 4096 and rising and lens[-1] == len(call.query)


def _table_fits(call: Any) -> bool:
    table, lens = call.batch.block_table, call.batch.kv_lens
    shaped = table.dtype == torch.int32 and table.dim() == 2 and len(table) == len(lens)
    return shaped and table.shape[1] * call.keys.shape[1] >= max(lens)


def _mask_fits(call: Any) -> bool:
    batch, mask = call.batch, call.batch.mask
    if batch.sparse_mode != SparseMode.MASK:
        return mask.shape == (FIXED_MASK_SIZE, FIXED_MASK_SIZE)
    wide = mask.shape[-1] >= batch.block_table.shape[1] * call.keys.shape[1]
    rows = (len(call.query), 1, call.query.shape[1])
    return batch.layout == "BSND" and mask.shape[:-1] == rows and wide


def _every_row_sees_a_key(call: Any) -> bool:
    batch = call.batch
    if batch.sparse_mode == SparseMode.MASK:
        read = torch.arange(batch.mask.shape[-1]) < torch.tensor(batch.kv_lens).view(-1, 1, 1, 1)
        return bool((read & ~batch.mask).any(dim=-1).all())
    lens = batch.query_lens
    if batch.layout == "TND":
        lens = [end - start for start, end in pairwise([0, *lens])]
    return all(rows <= keys for rows, keys in zip(lens, batch.kv_lens, strict=True))


def _slots_are_distinct(call: Any) -> bool:
    # Padded rows all go to the null block, whose contents no query sees.
    live = call.slots[call.slots >= call.keys.shape[1]]
    return len(live.unique()) == len(live)


def _rotary_sizes_fit(call: Any) -> bool:
    unit, rotated = 64 // call.query.element_size(), call.cos_sin.shape[1]
    return call.head_size % unit == 0 and rotated % unit == 0 and rotated <= call.head_size


_PAGED = "PageAttention constraints"
_LIMITS = "constraints"

# Operator of the seam -> (the vendor's page, its contracts, checked in order).
CONTRACTS: dict[str, tuple[str, list[Contract]]] = {
    "attention": (
        "npu_fused_infer_attention_score",
        [
            Contract("query and caches are all float16 or all bfloat16", _attention_types),
            Contract(
                "query, caches, mask and block table are contiguous",
                lambda c: _contiguous(c.query, c.keys, c.values, c.batch.mask, c.batch.block_table),
            ),
            Contract(
                "lengths are lists of integers on the host",
                lambda c: all(
                    type(lens) is list and all(type(n) is int for n in lens)
                    for lens in (c.batch.query_lens, c.batch.kv_lens)
                ),
            ),
            Contract(
                "both caches are [blocks, block, kv_heads * head], at most 65,535 wide",
                lambda c: (
                    c.keys.dim() == 3
                    and c.keys.shape == c.values.shape
                    and c.keys.shape[2] <= 65535
                ),
                _PAGED,
            ),
            Contract(
                "a cache has fewer than 2^31 elements",
                lambda c: c.keys.numel() < 2**31,
                "the _v2 page, Q_S = 1 constraints",
            ),
            Contract(
                "the block size is 128, 256, 384 or 512",
                lambda c: c.keys.shape[1] in (128, 256, 384, 512),
                _PAGED,
            ),
            Contract(
                "the head size is a multiple of 16, at most 512",
                lambda c: c.query.shape[-1] % 16 == 0 and c.query.shape[-1] <= 512,
                "axis ranges",
            ),
            Contract("at most 256 query heads, and 64 to a KV head", _heads_fit),
            Contract(
                "the paged TND layout takes head size 128",
                lambda c: c.batch.layout != "TND" or c.query.shape[-1] == PACKED_HEAD_SIZE,
                "TND constraints",
            ),
            Contract("query lengths are plain in BSND and cumulative in TND", _query_lens_fit),
            Contract(
                "a request has at most 262,144 keys",
                lambda c: max(c.batch.kv_lens) <= 262144,
                "axis ranges",
            ),
            Contract("the block table is int32 and covers each KV length", _table_fits, _PAGED),
            Contract(
                "the mask is bool, int8 or uint8",
                lambda c: c.batch.mask.dtype in (torch.bool, torch.int8, torch.uint8),
            ),
            Contract("the mask is 2048 x 2048, or as wide as the block table", _mask_fits, _PAGED),
            Contract(
                "block ids are in the cache",
                lambda c: _within(c.batch.block_table, 0, len(c.keys) - 1),
                reads_values=True,
            ),
            Contract("no row is fully masked", _every_row_sees_a_key, "inner_precise", True),
        ],
    ),
    "write_kv": (
        "npu_scatter_pa_kv_cache",
        [
            Contract(
                "rows and caches have one type",
                lambda c: _same_type(c.key, c.value, c.keys, c.values),
                _LIMITS,
            ),
            Contract(
                "every input is contiguous",
                lambda c: _contiguous(c.key, c.value, c.keys, c.values, c.slots),
                _LIMITS,
            ),
            Contract(
                "rows have 3 dimensions and caches have 4",
                lambda c: c.key.dim() == c.value.dim() == 3 and c.keys.dim() == c.values.dim() == 4,
            ),
            Contract(
                "slots are int32 or int64, one a row",
                lambda c: (
                    c.slots.dtype in (torch.int32, torch.int64) and c.slots.shape == c.key.shape[:1]
                ),
            ),
            Contract(
                "slots are in the cache",
                lambda c: _within(c.slots, 0, c.keys.shape[0] * c.keys.shape[1] - 1),
                _LIMITS,
                reads_values=True,
            ),
            Contract("no slot is written twice", _slots_are_distinct, _LIMITS, reads_values=True),
        ],
    ),
    "rms_norm": (
        "npu_rms_norm",
        [
            Contract("x and gamma have one type", lambda c: _same_type(c.x, c.gamma), _LIMITS),
            Contract(
                "x has 2 to 8 dimensions and ends in gamma's shape",
                lambda c: 2 <= c.x.dim() <= 8 and c.x.shape[-1:] == c.gamma.shape,
            ),
        ],
    ),
    "add_rms_norm": (
        "npu_add_rms_norm",
        [
            Contract("all inputs have one type", lambda c: _same_type(c.x, c.residual, c.gamma)),
            Contract("x is not empty", lambda c: c.x.numel() > 0),
            Contract(
                "x has the residual's shape and ends in gamma's",
                lambda c: c.x.shape == c.residual.shape and c.x.shape[-1:] == c.gamma.shape,
            ),
        ],
    ),
    "rotary": (
        "npu_mrope",
        [
            Contract(
                "query, key and table have one type",
                lambda c: _same_type(c.query, c.key, c.cos_sin),
            ),
            Contract(
                "query and key are [tokens, heads * head]",
                lambda c: c.query.dim() == c.key.dim() == 2 and c.positions.shape == (len(c.key),),
            ),
            Contract("head and rotary sizes are multiples of 64 bytes", _rotary_sizes_fit, _LIMITS),
            Contract(
                "positions are in the table",
                lambda c: _within(c.positions, 0, len(c.cos_sin) - 1),
                reads_values=True,
            ),
        ],
    ),
    "swiglu": (
        "npu_swiglu",
        [
            Contract("x is float32, float16 or bfloat16", lambda c: _same_type(c.x)),
            Contract("x is contiguous", lambda c: _contiguous(c.x)),
            Contract(
                "x is not empty and splits in two",
                lambda c: c.x.numel() > 0 and c.x.shape[-1] % 2 == 0,
            ),
        ],
    ),
    "top_k_top_p": (
        "npu_top_k_top_p",
        [
            Contract(
                "p has the logits' type and k is int32",
                lambda c: _same_type(c.logits, c.top_p) and c.top_k.dtype == torch.int32,
            ),
            Contract(
                "logits have 2 dimensions, with a p and a k for each row",
                lambda c: (
                    c.logits.dim() == 2 and c.top_p.shape == c.top_k.shape == c.logits.shape[:1]
                ),
            ),
            Contract("p is in [0, 1]", lambda c: _within(c.top_p, 0, 1), reads_values=True),
            Contract(
                "k is in [1, 1024] and within the row",
                lambda c: _within(c.top_k, 1, min(LARGEST_TOP_K, c.logits.shape[1])),
                reads_values=True,
            ),
        ],
    ),
}


@contextmanager
def unobserved() -> Iterator[None]:
    """Hides the enclosed operators from the audit and from graph capture."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def _guard(name: str, operator: Callable[..., Any]) -> Callable[..., Any]:
    page, contracts = CONTRACTS[name]
    parameters = list(inspect.signature(getattr(Operators, name)).parameters)[1:]

    def guarded(*args: Any) -> Any:
        call = SimpleNamespace(**dict(zip(parameters, args, strict=True)))
        with unobserved():
            for contract in contracts:
                if (args[0].is_cpu or not contract.reads_values) and not contract.holds(call):
                    shapes = [f"{a.dtype}{list(a.shape)}" for a in args if isinstance(a, Tensor)]
                    raise ContractError(
                        f"{name} breaks a rule of Ascend's {page} ({contract.section}): "
                        f"{contract.rule}. It was given {', '.join(shapes)}."
                    )
        return operator(*args)

    return guarded


def checked(operators: Operators) -> Operators:
    """The same operators, raising ContractError for a call that an NPU would refuse."""
    guarded = {name: _guard(name, getattr(operators, name)) for name in CONTRACTS}
    plain = {"pack_weight": operators.pack_weight, "linear": operators.linear}
    return cast(Operators, SimpleNamespace(**guarded, **plain))
