"""Formulas that stand in for the Triton kernels which take the interpreter longest.

`short_cuts=False` interprets every kernel, and tests/guest/vllm_ascend/test_seam.py holds the two
to the same replies. A formula takes the grid, and the kernel's arguments by their names.
"""

import os

from tests.support.vendor_engine import SHORT_CUTS

_FORMULAS = {}


def are_taken():
    return os.environ.get(SHORT_CUTS) == "1"


def stand_in_for(kernel):
    return _FORMULAS.get(kernel.__name__) if are_taken() else None


def _stands_in_for(name):
    return lambda formula: _FORMULAS.setdefault(name, formula)


def _rows(pointer, count, stride, width):
    """Returns what a kernel reads of a tensor that it knows only by its address."""
    return pointer.as_strided((count, width), (stride, 1))


def _rotate(call, pointer, row_stride, heads):
    tokens, half = call.num_tokens, call.rope_dim // 2
    if call.USE_COS_SIN:
        table = call.cos_sin_ptr[call.pos_ptr.as_strided((tokens,), (1,))]
        cos, sin = table[:, :half], table[:, half : 2 * half]
    else:
        cos = _rows(call.cos_ptr, tokens, call.cos_row_stride, half)
        sin = _rows(call.sin_ptr, tokens, call.sin_row_stride, half)
    cos, sin = cos[:, None].float(), sin[:, None].float()
    turned = pointer.as_strided((tokens, heads, 2 * half), (row_stride, call.hd, 1))
    x, y = turned.chunk(2, -1) if call.IS_NEOX_STYLE else (turned[..., ::2], turned[..., 1::2])
    new_x, new_y = x * cos - y * sin, y * cos + x * sin
    x.copy_(new_x)
    y.copy_(new_y)


@_stands_in_for("_triton_rope")
def _rotate_query_and_key(grid, call):
    _rotate(call, call.q_ptr, call.q_row_stride, call.n_qh)
    _rotate(call, call.k_ptr, call.k_row_stride, call.n_kh)


@_stands_in_for("_triton_rope_siso")
def _rotate_one(grid, call):
    _rotate(call, call.qk_ptr, call.qk_row_stride, call.n_h)
