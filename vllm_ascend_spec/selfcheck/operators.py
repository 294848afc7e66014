"""Each operator of the seam on the device, beside its formula in float32 on the CPU."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from vllm_ascend_spec.attention.paged.metadata import Group
from vllm_ascend_spec.device.base import PACKED_HEAD_SIZE, Operators
from vllm_ascend_spec.operators.top_k_top_p import top_k_top_p_by_sorting
from vllm_ascend_spec.selfcheck import Finding, attempt, require

BLOCK = 128
TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 3e-3, torch.float32: 2e-5}
Pair = tuple[Tensor, Tensor]  # the operator's result, and the formula's


class Trial:
    def __init__(self, operators: Operators, where: torch.device, dtype: torch.dtype) -> None:
        self.operators, self.where, self.dtype = operators, where, dtype

    def random(self, *shape: int) -> Tensor:
        """Float32 on the CPU, with values that the trial's type holds exactly."""
        return torch.randn(shape).to(self.dtype).float()

    def put(self, *tensors: Tensor) -> list[Tensor]:
        return [
            t.to(self.where, self.dtype if t.is_floating_point() else t.dtype, copy=True)
            for t in tensors
        ]


def linear(t: Trial, rows: int = 5, inputs: int = 576, outputs: int = 200) -> Pair:
    x, weight, bias = t.random(rows, inputs), t.random(outputs, inputs), t.random(outputs)
    there = t.put(x, weight, bias)
    got = t.operators.linear(there[0], t.operators.pack_weight(there[1]), outputs, there[2])
    return got, functional.linear(x, weight, bias)


def rms_norm(t: Trial, rows: int = 5, size: int = 128) -> Pair:
    x, gamma = t.random(rows, 3, size), t.random(size)
    there = t.put(x, gamma)
    return t.operators.rms_norm(there[0], there[1], 1e-5), functional.rms_norm(
        x, [size], gamma, 1e-5
    )


def add_rms_norm(t: Trial, rows: int = 5, size: int = 576) -> Pair:
    x, residual, gamma = t.random(rows, size), t.random(rows, size), t.random(size)
    there = t.put(x, residual, gamma)
    got = t.operators.add_rms_norm(there[0], there[1], there[2], 1e-5)
    return torch.cat(got), torch.cat(
        [functional.rms_norm(x + residual, [size], gamma, 1e-5), x + residual]
    )


def rotary(t: Trial, size: int = 64, rotated: int = 64, interleaved: bool = False) -> Pair:
    both, table, positions = t.random(5, 4 * size), t.random(40, rotated), torch.randint(40, (5,))
    there = t.put(positions, both, table)
    query, key = there[1].split([3 * size, size], dim=1)
    got = t.operators.rotary(there[0], query, key, there[2], size, interleaved)
    heads, (cos, sin) = both.view(5, 4, size).clone(), table[positions, None].chunk(2, dim=-1)
    turned = heads[..., :rotated]
    a, b = (turned[..., 0::2], turned[..., 1::2]) if interleaved else turned.chunk(2, dim=-1)
    a[:], b[:] = a * cos - b * sin, b * cos + a * sin
    return torch.cat(got, dim=1), heads.flatten(1)


def swiglu(t: Trial, rows: int = 5, size: int = 1536) -> Pair:
    x = t.random(rows, 2 * size)
    return t.operators.swiglu(*t.put(x)), functional.silu(x[:, :size]) * x[:, size:]


def write_kv(t: Trial) -> Pair:
    rows, caches = t.random(2, 6, 3, 64), t.random(2, 3, BLOCK, 3, 64)
    slots = torch.tensor([130, 383, 128, 256, 0, 0])  # the last two are padding
    new, there, places = t.put(rows, caches, slots)
    t.operators.write_kv(new[0], new[1], there[0], there[1], places)
    caches.flatten(1, 2)[:, slots[:4]] = rows[:, :4]
    return there[:, 1:], caches[:, 1:]


def top_k_top_p(t: Trial) -> Pair:
    logits = torch.randperm(4 * 2048).view(4, 2048) / 256  # no ties, so no choice between them
    top_p, top_k = torch.tensor([1, 0.9, 0.5, 0.99]), torch.tensor([1, 50, 1024, 7]).int()
    got = t.operators.top_k_top_p(logits.to(t.where), top_p.to(t.where), top_k.to(t.where))
    return got.isfinite().float(), top_k_top_p_by_sorting(logits, top_p, top_k).isfinite().float()


def attention(
    t: Trial,
    query_lens: list[int],
    masked: bool,
    size: int = 64,
    window: int | None = None,
    heads: tuple[int, int] = (6, 2),
) -> Pair:
    """The requests share their first block, as after a hit in the prefix cache."""
    count, (query_heads, kv_heads) = len(query_lens), heads
    lengths = [rows + int(torch.randint(BLOCK, 2 * BLOCK, ())) for rows in query_lens]
    width = max(lengths) // BLOCK + 2
    table = torch.randperm(count * width).view(count, width).int()
    table[:, 0] = table[0, 0]
    query = t.random(sum(query_lens), query_heads, size)
    keys, values = t.random(2, count * width, BLOCK, kv_heads * size)

    there = t.put(query, keys, values, table, torch.tensor(lengths).int())
    group = Group(
        slice(0, len(query)),
        query_lens,
        kv_lens=[length + 4 * masked for length in lengths],  # four drafts were rejected
        block_table=there[3],
        block_size=BLOCK,
        seq_lens=there[4] if masked else None,
        packed=size == PACKED_HEAD_SIZE and not masked,
    )
    got = t.operators.attention(group.pad(there[0]), there[1], there[2], group.batch(window), 0.2)

    wanted = []
    for rows, blocks, length in zip(query.split(query_lens), table, lengths, strict=True):
        k, v = (c[blocks].view(-1, kv_heads, size)[:length].transpose(0, 1) for c in (keys, values))
        back = torch.arange(length - len(rows), length)[:, None] - torch.arange(length)
        visible = (back >= 0) & (back < (window or length))
        result = functional.scaled_dot_product_attention(
            rows.transpose(0, 1), k, v, visible, scale=0.2, enable_gqa=True
        )
        wanted.append(result.transpose(0, 1))
    return group.unpad(got), torch.cat(wanted)


_ATTENTION_KINDS = {
    "decode": ([1, 1, 1], True),
    "verify": ([5, 2, 17], True),
    "prefill": ([40, 33], False),
}
TRIALS: dict[str, Callable[[Trial], Pair]] = {
    "linear": linear,
    "rms_norm": rms_norm,
    "add_rms_norm": add_rms_norm,
    "rotary": rotary,
    "rotary (interleaved)": partial(rotary, interleaved=True),
    "swiglu": swiglu,
    "write_kv": write_kv,
    "top_k_top_p": top_k_top_p,
    **{
        f"attention ({kind}, head {size}{', window' * bool(window)})": partial(
            attention, query_lens=lens, masked=masked, size=size, window=window
        )
        for kind, (lens, masked) in _ATTENTION_KINDS.items()
        for size in (64, 128)
        for window in (None, 9)
    },
}


def compare(trial: Callable[..., Pair], setting: Trial, **sizes: Any) -> float:
    """The largest error as a share of the largest value. Raises if the type cannot explain it."""
    got, wanted = trial(setting, **sizes)
    require(got.shape == wanted.shape, f"shape {list(got.shape)}, not {list(wanted.shape)}")
    error = float((got.cpu().float() - wanted).abs().max() / wanted.abs().max().clamp(min=1))
    require(error <= TOLERANCES[setting.dtype], f"error {error:.2g} in {setting.dtype}")
    return error


def findings(operators: Operators, where: torch.device) -> Iterator[Finding]:
    def check(trial: Callable[[Trial], Pair]) -> str:
        torch.manual_seed(0)
        types = (torch.bfloat16, torch.float16)
        return f"error {max(compare(trial, Trial(operators, where, t)) for t in types):.1g}"

    remedy = "Do not serve. Check the versions above, and report this with `check --json`."
    for name, trial in TRIALS.items():
        yield attempt(f"operator {name}", remedy, partial(check, trial))
