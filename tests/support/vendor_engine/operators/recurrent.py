"""The gated delta net's convolution and delta rule, which vllm-ascend takes from fla_npu.

The wheel pins no version of that package. So the rule for decoding comes in two, and the variable
KERNEL_VARIABLE selects one of KERNELS by its name.
"""

import os
from itertools import accumulate

import torch
from torch.nn.functional import silu, softplus

from tests.support.vendor_engine.operators.rules import (
    BFLOAT16,
    FLA,
    INDICES,
    implemented,
    operator,
    poison,
    require,
    require_halves,
    spans,
)
from vllm_ascend_spec.ascend.attention.recurrent.delta_rule import Batch, torch_body
from vllm_ascend_spec.ascend.ops.operators.operator import same_dtype

KERNEL_VARIABLE = "VENDOR_ENGINE_RECURRENT_KERNEL"
# Whether a kernel gives up, from a request's rows and the tokens that its last step accepted. It
# then returns without an error, and leaves that request and all later ones unwritten.
KERNELS = {
    "newer": lambda rows, accepted: False,  # at 5ae1cd3, in arch22/
    "older": lambda rows, accepted: rows > 8 or not 1 <= accepted <= rows,  # at 17e24fd
}
_HEAD_SIZE, _CHUNK = 128, 64


def _convolved_sequences(x, weight, bias, states, starts, slots, skipped):
    """Yields each sequence's index, rows and state. The rules are those of aclnnCausalConv1d."""
    implemented(x.dim() == 2 and starts is not None and slots is not None, "packed rows with slots")
    require_halves(x, weight, states, *([] if bias is None else [bias]))
    taps, width = weight.shape
    require(2 <= taps <= 4 and width == x.shape[1], "the weight is [2 to 4 taps, a row's width]")
    require(width % 16 == 0, "a row's width is a multiple of 16")
    shaped = states.dim() == 3 and states.shape[1] >= taps - 1 and states.shape[2] == width
    require(shaped, "the states are [slots, at least the taps less one, a row's width]")
    listed = starts.dtype in INDICES and slots.dtype in INDICES and starts[0] == 0
    require(listed and slots.shape == (len(starts) - 1,), "each sequence has a start and a slot")
    sequences = zip(spans(starts[1:].tolist(), len(x)), slots.tolist(), strict=True)
    for index, (rows, slot) in enumerate(sequences):
        if rows.stop > rows.start and slot not in skipped:
            require(0 <= slot < len(states), "slots are among the states")
            yield index, rows, states[slot]


def _convolve(inputs, weight, bias, activation):
    require(activation in (None, "silu", "swish"), "the activation is SiLU or none")
    count = len(inputs) - len(weight) + 1
    total = sum(inputs[n : n + count].float() * tap for n, tap in enumerate(weight))
    total = total if bias is None else total + bias
    return silu(total) if activation else total


@operator(FLA)
def causal_conv1d_fn(
    x,
    weight,
    bias,
    conv_states=None,
    query_start_loc=None,
    cache_indices=None,
    has_initial_state=None,
    activation="silu",
    pad_slot_id=-1,
    null_block_id=0,
    head_num=0,
):
    """For prefill. With `head_num`, it returns [heads, rows, size]."""
    output, kept = poison(x.shape, x.dtype), len(weight) - 1
    for index, rows, state in _convolved_sequences(
        x, weight, bias, conv_states, query_start_loc, cache_indices, (pad_slot_id, null_block_id)
    ):
        resumes = has_initial_state is not None and has_initial_state[index]
        inputs = torch.cat([state[:kept] if resumes else torch.zeros_like(state[:kept]), x[rows]])
        output[rows], state[:kept] = _convolve(inputs, weight, bias, activation), inputs[-kept:]
    return output.unflatten(1, (head_num, -1)).transpose(0, 1).contiguous() if head_num else output


@operator(FLA)
def causal_conv1d_update(
    x,
    conv_state,
    weight,
    bias=None,
    activation=None,
    conv_state_indices=None,
    num_accepted_tokens=None,
    query_start_loc=None,
    max_query_len=-1,
    null_block_id=0,
    out=None,
):
    """For decoding. With drafts a state keeps every row, and is read from the last accepted one."""
    kept, speculates = len(weight) - 1, num_accepted_tokens is not None
    require(not speculates or kept == 3, "drafts go with 4 taps")
    output = poison(x.shape, x.dtype) if out is None else out
    for index, rows, state in _convolved_sequences(
        x, weight, bias, conv_state, query_start_loc, conv_state_indices, (-1, null_block_id)
    ):
        is_short = max_query_len < 0 or rows.stop - rows.start <= max_query_len
        require(is_short, "no sequence exceeds `max_query_len`")
        # The kernel clamps this offset, and keeps only the last rows if the state is too short.
        skip = int(num_accepted_tokens[index]) - 1 if speculates else 0
        skip = min(max(skip, 0), len(state) - kept)
        inputs = torch.cat([state[skip : skip + kept], x[rows]])
        stored = inputs[1:] if speculates and len(inputs) - 1 <= len(state) else inputs[-kept:]
        output[rows], state[: len(stored)] = _convolve(inputs, weight, bias, activation), stored
    return output


def _unit(x):
    return x * (x.square().sum(dim=-1, keepdim=True) + 1e-6).rsqrt()


def _check_rows(query, key, value, g, beta, states):
    require(same_dtype(query, key, value, among=BFLOAT16), "queries, keys and values are bfloat16")
    sized = query.dim() == 3 and query.shape[2] == value.shape[2] == _HEAD_SIZE
    require(sized and query.shape == key.shape, "rows are [tokens, heads, 128]")
    heads = value.shape[1]
    require(heads % key.shape[1] == 0 and heads <= 256, "up to 256 value heads share the key heads")
    gated = g.shape == beta.shape == value.shape[:2] == (len(key), heads)
    require(gated, "each value head of each token has a decay and a strength")
    shaped = states.shape[1:] == (heads, _HEAD_SIZE, _HEAD_SIZE)
    require(shaped and states.dtype in BFLOAT16, "states are [slots, heads, values, keys]")


@operator(FLA)
def recurrent_gated_delta_rule(
    query,
    key,
    value,
    state,
    *,
    beta,
    scale,
    actual_seq_lengths,  # the rows to skip, and then each request's rows
    ssm_state_indices,  # a slot for each row, [rows] or [requests, the most rows]
    num_accepted_tokens=None,
    g,
    use_qk_l2norm_in_kernel=False,
    use_gate_in_kernel=False,
    use_beta_sigmoid_in_kernel=False,
    A_log=None,
    dt_bias=None,
):
    """Starts from the slot of the last accepted row, and stores the state after every row.

    The rules are those of its docs/api.md and its kernel, which itself checks no slot.
    """
    _check_rows(query, key, value, g, beta, state)
    has_terms = [term is not None and term.dtype == torch.float32 for term in (A_log, dt_bias)]
    require(all(has_terms) or not use_gate_in_kernel, "a raw decay comes with its float32 terms")
    require(use_gate_in_kernel or g.dtype == torch.float32, "a finished decay is float32")
    counts = [] if num_accepted_tokens is None else [num_accepted_tokens]
    typed = same_dtype(actual_seq_lengths, ssm_state_indices, *counts, among=(torch.int32,))
    require(typed, "lengths, slots and accepted counts are int32")
    _, *requests = spans(accumulate(actual_seq_lengths.tolist()), len(query))
    accepted = counts[0].tolist() if counts else [1] * len(requests)
    is_table, slots = ssm_state_indices.dim() == 2, ssm_state_indices.tolist()
    listed = len(accepted) == len(requests) and (not is_table or len(slots) == len(requests))
    require(listed, "each request has an accepted count and its slots")

    query, key, g, beta = query.float(), key.float(), g.float(), beta.float()
    if use_qk_l2norm_in_kernel:
        query, key = _unit(query), _unit(key)
    decay = (-A_log.exp() * softplus(g + dt_bias) if use_gate_in_kernel else g).exp()
    beta = beta.sigmoid() if use_beta_sigmoid_in_kernel else beta
    query, key = (
        x.repeat_interleave(value.shape[1] // x.shape[1], 1) for x in (query * scale, key)
    )

    gives_up = KERNELS[os.environ.get(KERNEL_VARIABLE, "newer")]
    output = poison(value.shape, value.dtype)
    for index, (rows, last) in enumerate(zip(requests, accepted, strict=True)):
        if not (count := rows.stop - rows.start):
            continue
        if gives_up(count, last):
            break
        # In a flat list, a request that accepted more than its rows reads the next one's slot.
        own = slots[index] if is_table else slots[rows.start :]
        require(last >= 1 and max(last, count) <= len(own), "each row, old or new, has a slot")
        inside = all(0 <= slot < len(state) for slot in [own[last - 1], *own[:count]])
        require(inside, "slots are among the states")
        now = state[own[last - 1]].float()
        for row, slot in zip(range(rows.start, rows.stop), own, strict=False):
            now = now * decay[row, :, None, None]
            change = beta[row, :, None, None] * (
                value[row, :, :, None] - now @ key[row, :, :, None]
            )
            state[slot] = now.baddbmm_(change, key[row, :, None])
            output[row] = (now @ query[row, :, :, None])[..., 0]
    return output


@operator(FLA)
def chunk_gated_delta_rule_fwd(
    q,
    k,
    v,
    g,
    beta,
    *,
    initial_state=None,
    output_final_state=False,
    chunk_size=64,
    cu_seqlens=None,
    chunk_indices=None,
    scale=None,
    use_exp2=False,
    use_qk_l2norm_in_kernel=False,
    use_beta_sigmoid_in_kernel=False,
    allow_neg_eigval=False,
    disable_recompute=False,
    state_v_first=False,
    layout="BNSD",
):
    """For prefill, by our own chunked rule. The rules are those that vllm-ascend keeps for it."""
    plain = not (use_exp2 or use_beta_sigmoid_in_kernel or allow_neg_eigval or disable_recompute)
    resumes = output_final_state and state_v_first and initial_state is not None
    implemented(plain and resumes and chunk_size == _CHUNK, "the options of vllm-ascend on an A2")
    require(layout in ("BNSD", "BSND") and len(q) == 1, "packed sequences make one batch")
    query, key, value = (x[0].transpose(0, 1) if layout == "BNSD" else x[0] for x in (q, k, v))
    _check_rows(query, key, value, g[0], beta[0], initial_state)
    require(g.dtype == torch.float32, "a finished decay is float32")
    sequences = spans(cu_seqlens[1:], len(query))
    sizes = [rows.stop - rows.start for rows in sequences]
    filled = cu_seqlens[0] == 0 and len(sizes) == len(initial_state) and all(sizes)
    require(filled, "each sequence has rows and a state")
    chunks = [n for i, size in enumerate(sizes) for c in range(-(-size // _CHUNK)) for n in (i, c)]
    require(list(chunk_indices) == chunks, "the chunks' indices agree with the lengths")

    query, key = (_unit(x.float()) if use_qk_l2norm_in_kernel else x for x in (query, key))
    parts = (query * (scale or _HEAD_SIZE**-0.5), key, value, g[0], beta[0])
    rows = torch.cat([part.float().flatten(1) for part in parts], dim=1)
    table = [[i, sequences[i].start, size, size, 1, 0] for i, size in enumerate(sizes)]  # by Span
    batch = Batch(torch.tensor(table, dtype=torch.int32), most_rows=sizes, max_k=0)
    states = initial_state.mT.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    output = torch_body.delta_rule(rows, rows[:1, None], states, batch)
    output[cu_seqlens[-1] :] = torch.nan
    return output[None].to(v.dtype), states.mT.to(initial_state.dtype).contiguous()
