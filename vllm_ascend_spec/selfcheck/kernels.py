"""Each kernel on the device, beside its reference on the CPU.

The reference of a stand-in is vLLM's own kernel where Triton's interpreter runs. On an NPU it is
the stand-in on the CPU, which the test suite holds to vLLM's.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.triton_utils import HAS_TRITON
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

from vllm_ascend_spec import environment
from vllm_ascend_spec.kernels import choice
from vllm_ascend_spec.kernels.bookkeeping.table import STAND_INS, locate
from vllm_ascend_spec.kernels.bookkeeping.world import CASES, World
from vllm_ascend_spec.kernels.verify import Rows, Rule, Sampling, torch_body, verify
from vllm_ascend_spec.selfcheck import Finding, attempt, require
from vllm_ascend_spec.selfcheck.families import FAMILIES

_CPU = torch.device("cpu")
_SEEDS = range(3)
# These two kernels use what Triton's interpreter lacks.
_PLAIN_REFERENCES: dict[str, Any] = {
    "sample.states.apply_top_k_top_p": apply_top_k_top_p_pytorch,
    "metrics.logits.get_num_nans": lambda logits: (logits != logits).sum(1, dtype=torch.int32),
}


def interpretable(name: str) -> Any:
    """Upstream's version of a kernel, in a form that runs on the CPU."""
    return _PLAIN_REFERENCES.get(name) or getattr(*locate(name))


def assert_same(got: Any, wanted: Any) -> None:
    if isinstance(got, Tensor):
        torch.testing.assert_close(got.cpu(), wanted.cpu(), equal_nan=True, rtol=1e-5, atol=1e-5)
    elif isinstance(got, SimpleNamespace):
        assert_same(list(vars(got).values()), list(vars(wanted).values()))
    elif isinstance(got, list | tuple):
        for mine, other in zip(got, wanted, strict=True):
            assert_same(mine, other)
    else:
        require(np.array_equal(got, wanted), f"{got} is not {wanted}")


class _OnDevice:
    """Calls a kernel with copies of its CPU arguments, and copies what it wrote back."""

    def __init__(self, function: Any, where: torch.device) -> None:
        self._function, self._where = function, where

    def __getitem__(self, grid: Any) -> "_OnDevice":
        return _OnDevice(self._function[grid], self._where)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        copies: list[tuple[Tensor, Tensor]] = []

        def move(value: Any) -> Any:
            if isinstance(value, SimpleNamespace):
                return SimpleNamespace(**{name: move(v) for name, v in vars(value).items()})
            if not isinstance(value, Tensor):
                return value
            like: Any = {"dtype": value.dtype, "device": self._where}
            copies.append((value, torch.empty_strided(value.shape, value.stride(), **like)))
            return copies[-1][1].copy_(value)

        result = self._function(*map(move, args), **{name: move(v) for name, v in kwargs.items()})
        for original, copy in copies:
            original.copy_(copy)
        return result


def _stand_in(name: str, where: torch.device, interprets: bool) -> str:
    row = STAND_INS[name]
    fused = row.fused_on_ascend and choice.current() is choice.Kernels.TRITON
    served = _OnDevice(getattr(*locate(name)) if fused else row.function, where)
    reference = interpretable(name) if interprets and not fused else row.function
    return _compare(
        lambda seed: CASES[name](World(seed), served),
        lambda seed: CASES[name](World(seed), reference),
        reference_is_interpreted=reference is not row.function,
    )


def _family(run: Callable[..., Any], where: torch.device, interprets: bool) -> str:
    return _compare(
        lambda seed: run(seed, where, True),
        lambda seed: run(seed, _CPU, not interprets),
        reference_is_interpreted=interprets,
    )


def _compare(
    ours: Callable[[int], Any], reference: Callable[[int], Any], reference_is_interpreted: bool
) -> str:
    for seed in _SEEDS:
        got = ours(seed)
        try:
            wanted = reference(seed)
        except Exception as error:
            if not reference_is_interpreted:
                raise
            # Triton 3.9's interpreter fails on some of vLLM's kernels, which is no fault of ours.
            return f"runs, but is not compared: Triton cannot interpret vLLM's kernel ({error})"
        assert_same(got, wanted)
    return "equal"


def _verification(rule: Rule, where: torch.device) -> str:
    torch.manual_seed(0)
    requests, width, vocab = 4, 4, 49_152
    guesses = 4 * torch.randn(requests, width, vocab)
    logits = (guesses + 0.5 * torch.randn(guesses.shape)).flatten(0, 1).bfloat16()
    first = torch.arange(requests, dtype=torch.int32) * width
    inputs = guesses.argmax(dim=-1).flatten().roll(1).int()
    given = (
        logits,
        inputs,
        torch.arange(len(logits)),
        first,
        first + width,
        torch.arange(requests),
    )
    settings = (
        torch.tensor([0, 1, 0.7, 0.5]),
        torch.tensor([vocab, vocab, 50, vocab], dtype=torch.int32),
        torch.tensor([1, 1, 0.9, 1]),
        torch.tensor([0, 0, 0, 0.05]),
        torch.randint(2**62, (requests,)),
        torch.zeros(requests, dtype=torch.bool),
    )

    def run(body: Callable[..., Any], side: torch.device) -> Any:
        rows: Any = [tensor.to(side) for tensor in given]
        values: Any = [tensor.to(side) for tensor in settings]
        draft_logits = guesses[:, :-1].contiguous().bfloat16().to(side)
        sampling = replace(Sampling(*values), rule=rule, draft_logits=draft_logits)
        return body(Rows._make([*rows, width]), sampling)[:3]

    assert_same(run(verify, where), run(torch_body.verify, _CPU))
    return "equal"


def findings(where: torch.device) -> Iterator[Finding]:
    remedy = "Set ASCEND_SPEC_KERNELS=torch, check again, and report this with `check --json`."
    for rule in Rule:
        name = f"kernel verify ({rule.name.lower()})"
        yield attempt(name, remedy, partial(_verification, rule, where))
    interprets = where.type == "cpu"
    if interprets and not (HAS_TRITON and environment.triton_interprets()):
        return  # the stand-ins would be compared with themselves
    for name in CASES:
        yield attempt(f"kernel {name}", remedy, partial(_stand_in, name, where, interprets))
    for name, run in FAMILIES.items():
        yield attempt(f"kernel {name}", remedy, partial(_family, run, where, interprets))
