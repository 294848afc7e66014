"""Formulas that stand in for the Triton kernels which take the interpreter longest.

`short_cuts=False` interprets every kernel, and tests/guest/vllm_ascend/test_seam.py holds the two
to the same replies. A formula takes the grid, and the kernel's arguments by their names. It
returns NotImplemented to leave a call to the kernel, as for every token that is drawn at random.
It must not call `numpy`, after which the audit would take the tensor for the host's.
"""

import ctypes
import os

import torch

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


@_stands_in_for("fused_gdn_prepare_kernel")
def _split_recurrent_inputs(grid, call):
    tokens, heads = call.num_tokens, call.BA_WIDTH
    both = _rows(call.mixed_ba_ptr, tokens, call.BA_ROW_STRIDE, 2 * heads)
    _rows(call.b_ptr, tokens, heads, heads).copy_(both[:, :heads])
    _rows(call.a_ptr, tokens, heads, heads).copy_(both[:, heads:])
    mixed = _rows(call.mixed_qkvz_ptr, tokens, call.QKVZ_ROW_STRIDE, call.QKV_WIDTH)
    _rows(call.mixed_qkv_ptr, tokens, call.QKV_WIDTH, call.QKV_WIDTH).copy_(mixed)
    _rows(call.core_attn_out_ptr, tokens, call.CORE_WIDTH, call.CORE_WIDTH).zero_()


@_stands_in_for("_zero_kv_blocks_kernel")
def _zero_blocks(grid, call):
    columns = call.seg_addrs_ptr, call.seg_block_strides_ptr, call.seg_page_sizes_ptr
    for address, stride, size in zip(*(c[: grid[1]].tolist() for c in columns), strict=True):
        for block in call.block_ids_ptr[: grid[0]].tolist():
            ctypes.memset(address + 4 * block * stride, 0, 4 * size)


@_stands_in_for("_compute_slot_mappings_kernel")
def _map_slots(grid, call):
    if call.CP_SIZE != 1 or not hasattr(call, "HAS_SLOT_MAPPING_ENABLED"):
        return NotImplemented
    groups, requests = grid[0], grid[1] - 1
    starts, states = call.query_start_loc.tolist(), call.idx_mapping.tolist()
    positions, addresses = call.pos.tolist(), call.block_table_ptrs.tolist()
    slots = _rows(call.slot_mappings_ptr, groups, call.slot_mappings_stride, call.max_num_tokens)
    slots.fill_(call.PAD_ID)
    for group, mapping in enumerate(slots):
        if call.HAS_SLOT_MAPPING_ENABLED and not call.slot_mapping_enabled[group]:
            continue
        width, size = int(call.block_table_strides[group]), int(call.block_sizes[group])
        for request in range(requests):
            if states[request] >= 0:
                row = (ctypes.c_int32 * width).from_address(
                    addresses[group] + 4 * width * states[request]
                )
                own = slice(starts[request], starts[request + 1])
                places = (divmod(position, size) for position in positions[own])
                # Past the row's end, the kernel reads block 0.
                found = [(row[i] if i < width else 0) * size + offset for i, offset in places]
                mapping[own] = torch.tensor(found, dtype=mapping.dtype)
    return None


@_stands_in_for("_categorical_sample_kernel")
def _pick_greedily(grid, call):
    tokens, blocks = call.num_tokens, call.num_blocks
    states = call.expanded_idx_mapping_ptr[:tokens]
    if call.temp_ptr[states[states >= 0]].any():
        return NotImplemented
    best = _rows(call.block_max_ptr, tokens, call.block_max_stride, blocks).argmax(1, keepdim=True)
    found = _rows(call.block_argmax_ptr, tokens, call.block_argmax_stride, blocks).gather(1, best)
    _rows(call.sampled_ptr, tokens, 1, 1).copy_(found)
    return None


@_stands_in_for("_categorical_finalize_kernel")
def _add_greedy_bonus_tokens(grid, call):
    requests = grid[0]
    steps, bounds = call.rejected_step_ptr[:requests].tolist(), call.cu_num_logits_ptr.tolist()
    rows = [start + step for start, step in zip(bounds, steps, strict=False)]
    if call.temp_ptr[call.expanded_idx_mapping_ptr[rows]].any():
        return NotImplemented
    peaks = _rows(call.local_max_ptr, requests, call.local_max_stride, call.num_blocks)
    tokens = _rows(call.local_argmax_ptr, requests, call.local_argmax_stride, call.num_blocks)
    for request, step in enumerate(steps):
        if rows[request] == bounds[request + 1] - 1:
            best = peaks[request].masked_fill(peaks[request].isnan(), -torch.inf).argmax()
            call.sampled_ptr[request, step] = tokens[request, best]
        call.num_sampled_ptr[request] = step + 1
    return None
