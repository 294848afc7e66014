"""Each kernel on the device, beside its reference on the CPU.

The reference of a stand-in is vLLM's own kernel where Triton's interpreter runs. On an NPU it is
the stand-in on the CPU, which the test suite holds to vLLM's.
"""

from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.triton_utils import HAS_TRITON
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

from vllm_ascend_spec import environment
from vllm_ascend_spec.ascend.attention.recurrent.delta_rule import delta_rule
from vllm_ascend_spec.ascend.attention.recurrent.delta_rule.sample_inputs import (
    mixed_batch as recurrent_batch,
)
from vllm_ascend_spec.ascend.attention.recurrent.delta_rule.torch_body import (
    delta_rule as in_chunks,
)
from vllm_ascend_spec.ascend.ops import choice
from vllm_ascend_spec.ascend.ops.choice import Kernels
from vllm_ascend_spec.ascend.ops.fallbacks.sample_state import SampleState
from vllm_ascend_spec.ascend.ops.fallbacks.table import FALLBACKS, JOINT_SAMPLES
from vllm_ascend_spec.ascend.ops.verify import Rule, torch_body, verify
from vllm_ascend_spec.ascend.ops.verify.probe import mixed_batch
from vllm_ascend_spec.tools.check import Finding, NotTried, attempt, require

_CPU = torch.device("cpu")
_SEEDS = range(3)
# These two kernels use what Triton's interpreter lacks.
_PLAIN_REFERENCES: dict[str, Any] = {
    "sample.states.apply_top_k_top_p": apply_top_k_top_p_pytorch,
    "metrics.logits.get_num_nans": lambda logits: (logits != logits).sum(1, dtype=torch.int32),
}


def interpretable(name: str) -> Any:
    """Upstream's version of a kernel, in a form that runs on the CPU."""
    return _PLAIN_REFERENCES.get(name) or getattr(*FALLBACKS[name].place)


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


def _stand_in(name: str, trial: Any, where: torch.device, interprets: bool) -> str:
    ours = FALLBACKS[name]
    fused = ours.fused_on_ascend and choice.current() is Kernels.TRITON
    served = _OnDevice(getattr(*ours.place) if fused else ours, where)
    reference = interpretable(name) if interprets and not fused else ours
    return _compare(
        lambda seed: trial(SampleState(seed), served),
        lambda seed: trial(SampleState(seed), reference),
        reference_is_interpreted=reference is not ours,
    )


def _joint(run: Callable[..., Any], where: torch.device, interprets: bool) -> str:
    fuses = choice.current() is Kernels.TRITON
    return _compare(
        lambda seed: run(seed, where, Kernels.TRITON if fuses else Kernels.TORCH),
        lambda seed: run(seed, _CPU, Kernels.REFERENCE if interprets else Kernels.TORCH),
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
            raise NotTried(f"it runs, but Triton cannot interpret vLLM's ({error})") from None
        assert_same(got, wanted)
    return "equal"


def _verification(rule: Rule, where: torch.device) -> str:
    assert_same(
        verify(*mixed_batch(rule, where))[:3], torch_body.verify(*mixed_batch(rule, _CPU))[:3]
    )
    return "equal"


def _delta_rule(where: torch.device) -> str:
    outcomes = []
    for place, body in ((where, delta_rule), (_CPU, in_chunks)):
        rows, recent, states, batch = recurrent_batch(place)
        outcomes.append([body(rows, recent, states, batch).cpu(), states[1:].cpu()])
    error = max(float((got - wanted).abs().max()) for got, wanted in zip(*outcomes, strict=True))
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-4)  # a product in 16 bits would fail
    return f"error {error:.1g}"


def findings(where: torch.device) -> Iterator[Finding]:
    remedy = "Set ASCEND_SPEC_KERNELS=torch, check again, and report this with `check --json`."
    for rule in Rule:
        name = f"kernel verify ({rule.name.lower()})"
        yield attempt(name, remedy, partial(_verification, rule, where))
    yield attempt("kernel delta rule", remedy, partial(_delta_rule, where))
    interprets = where.type == "cpu"
    if interprets and not (HAS_TRITON and environment.triton_interprets()):
        yield Finding("kernels of the runner", None, "comparing them with vLLM's needs Triton")
        return
    for name, each in FALLBACKS.items():
        if each.run_on_sample:
            check = partial(_stand_in, name, each.run_on_sample, where, interprets)
            yield attempt(f"kernel {name}", remedy, check)
    for name, run in JOINT_SAMPLES.items():
        yield attempt(f"kernel {name}", remedy, partial(_joint, run, where, interprets))
