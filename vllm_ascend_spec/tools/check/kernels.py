"""Compares each kernel on the device with its reference on the CPU.

Where Triton's interpreter runs, the reference for a torch fallback is vLLM's own kernel. On an NPU
the reference is the same fallback on the CPU, which the test suite compares with vLLM's kernel.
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
    delta_rule as torch_delta_rule,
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
# vLLM's kernels for these two use features that Triton's interpreter lacks.
_TORCH_REFERENCES: dict[str, Any] = {
    "sample.states.apply_top_k_top_p": apply_top_k_top_p_pytorch,
    "metrics.logits.get_num_nans": lambda logits: (logits != logits).sum(1, dtype=torch.int32),
}


def interpretable(name: str) -> Any:
    """Returns vLLM's version of the named kernel, in a form that runs on the CPU."""
    return _TORCH_REFERENCES.get(name) or getattr(*FALLBACKS[name].place)


def assert_same(got: Any, wanted: Any) -> None:
    """Asserts that two results are equal, looking inside lists, tuples and namespaces."""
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
    """Wraps a kernel so that it runs on `device` but takes CPU tensors.

    A call copies the tensor arguments to the device, with their strides, and back afterwards.
    """

    def __init__(self, function: Any, device: torch.device) -> None:
        self._function = function
        self._device = device

    def __getitem__(self, grid: Any) -> "_OnDevice":
        """Supports Triton's launch syntax, `kernel[grid](...)`."""
        return _OnDevice(self._function[grid], self._device)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        copies: list[tuple[Tensor, Tensor]] = []

        def move(value: Any) -> Any:
            if isinstance(value, SimpleNamespace):
                return SimpleNamespace(**{name: move(v) for name, v in vars(value).items()})
            if not isinstance(value, Tensor):
                return value
            moved = torch.empty_strided(
                value.shape, value.stride(), dtype=value.dtype, device=self._device
            )
            copies.append((value, moved))
            return moved.copy_(value)

        result = self._function(*map(move, args), **{name: move(v) for name, v in kwargs.items()})
        for original, copy in copies:
            original.copy_(copy)
        return result


def _check_fallback(name: str, run_on_sample: Any, device: torch.device, interprets: bool) -> str:
    """Checks the version of a runner's kernel that a server would use on this device.

    That is the torch fallback, or vLLM's Triton kernel where it is the one that runs on Ascend.
    `interprets` says whether Triton's interpreter can run vLLM's kernel as the reference.
    """
    fallback = FALLBACKS[name]
    fused = fallback.fused_on_ascend and choice.current() is Kernels.TRITON
    served = _OnDevice(getattr(*fallback.place) if fused else fallback, device)
    reference = interpretable(name) if interprets and not fused else fallback
    return _compare(
        lambda seed: run_on_sample(SampleState(seed), served),
        lambda seed: run_on_sample(SampleState(seed), reference),
        reference_is_interpreted=reference is not fallback,
    )


def check_joint_sample(run: Callable[..., Any], device: torch.device, interprets: bool) -> str:
    """Checks a group of kernels that can only be run together, through one of `JOINT_SAMPLES`."""
    fuses = choice.current() is Kernels.TRITON
    return _compare(
        lambda seed: run(seed, device, Kernels.TRITON if fuses else Kernels.TORCH),
        lambda seed: run(seed, _CPU, Kernels.REFERENCE if interprets else Kernels.TORCH),
        reference_is_interpreted=interprets,
    )


def _compare(
    ours: Callable[[int], Any], reference: Callable[[int], Any], reference_is_interpreted: bool
) -> str:
    """Requires that `ours(seed)` equals `reference(seed)` for a few seeds."""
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


def _check_verify(rule: Rule, device: torch.device) -> str:
    # The fourth output, `rows_read`, is a statistic and not part of the result.
    assert_same(
        verify(*mixed_batch(rule, device))[:3], torch_body.verify(*mixed_batch(rule, _CPU))[:3]
    )
    return "equal"


def _check_delta_rule(device: torch.device) -> str:
    outcomes = []
    for body_device, body in ((device, delta_rule), (_CPU, torch_delta_rule)):
        rows, recent, states, batch = recurrent_batch(body_device)
        outcomes.append([body(rows, recent, states, batch).cpu(), states[1:].cpu()])
    error = max(float((got - wanted).abs().max()) for got, wanted in zip(*outcomes, strict=True))
    # The tolerance is tight enough that a matrix product in 16 bits would fail.
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-4)
    return f"error {error:.1g}"


def findings(device: torch.device) -> Iterator[Finding]:
    remedy = "Set ASCEND_SPEC_KERNELS=torch, check again, and report this with `check --json`."
    for rule in Rule:
        name = f"kernel verify ({rule.name.lower()})"
        yield attempt(name, remedy, partial(_check_verify, rule, device))
    yield attempt("kernel delta rule", remedy, partial(_check_delta_rule, device))
    interprets = device.type == "cpu"
    if interprets and not (HAS_TRITON and environment.triton_interprets()):
        yield Finding("kernels of the runner", None, "comparing them with vLLM's needs Triton")
        return
    for name, fallback in FALLBACKS.items():
        if fallback.run_on_sample:
            check = partial(_check_fallback, name, fallback.run_on_sample, device, interprets)
            yield attempt(f"kernel {name}", remedy, check)
    for name, run in JOINT_SAMPLES.items():
        yield attempt(
            f"kernel {name}", remedy, partial(check_joint_sample, run, device, interprets)
        )
