"""Compares each kernel on the device with its reference on the CPU.

Where Triton's interpreter runs, the reference for a torch fallback is vLLM's own kernel. On an NPU
the reference is the same fallback on the CPU, which the test suite compares with vLLM's kernel.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from vllm.triton_utils import HAS_TRITON
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

from vllm_ascend_spec import environment
from vllm_ascend_spec.ascend.attention.recurrent.delta_rule import delta_rule
from vllm_ascend_spec.ascend.attention.recurrent.delta_rule.torch_body import (
    delta_rule as torch_delta_rule,
)
from vllm_ascend_spec.ascend.attention.recurrent.sample_inputs import delta_rule_inputs
from vllm_ascend_spec.ascend.ops import choice
from vllm_ascend_spec.ascend.ops.choice import Kernels
from vllm_ascend_spec.ascend.ops.fallbacks import lookup
from vllm_ascend_spec.ascend.ops.fallbacks.sample_state import SampleState
from vllm_ascend_spec.ascend.ops.fallbacks.table import FALLBACKS, JOINT_SAMPLES
from vllm_ascend_spec.ascend.ops.verify import Rule, torch_body, verify
from vllm_ascend_spec.ascend.ops.verify.sample_inputs import mixed_batch
from vllm_ascend_spec.ascend.trials import kernels as trials
from vllm_ascend_spec.ascend.trials.comparison import OnDevice, assert_same
from vllm_ascend_spec.ascend.trials.model_sizes import ModelSizes
from vllm_ascend_spec.tools.check import Finding, NotTried, attempt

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


def _check_fallback(name: str, run_on_sample: Any, device: torch.device, interprets: bool) -> str:
    """Checks the version of a runner's kernel that a server would use on this device.

    That is the torch fallback, or vLLM's Triton kernel where it is the one that runs on Ascend.
    `interprets` says whether Triton's interpreter can run vLLM's kernel as the reference.
    """
    fallback = FALLBACKS[name]
    fused = fallback.fused_on_ascend and choice.for_kernel(fallback.title) is Kernels.TRITON
    served = OnDevice(getattr(*fallback.place) if fused else fallback, device)
    reference = interpretable(name) if interprets and not fused else fallback
    return _compare(
        lambda seed: run_on_sample(SampleState(seed), served),
        lambda seed: run_on_sample(SampleState(seed), reference),
        reference_is_interpreted=reference is not fallback,
    )


def check_joint_sample(run: Callable[..., Any], device: torch.device, interprets: bool) -> str:
    """Checks a group of kernels that can only be run together, through one of `JOINT_SAMPLES`."""
    fuses = all(choice.for_kernel(each.title) is Kernels.TRITON for each in lookup.FAMILY)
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
        rows, recent, states, batch = delta_rule_inputs(body_device)
        outcomes.append([body(rows, recent, states, batch).cpu(), states[1:].cpu()])
    error = max(float((got - wanted).abs().max()) for got, wanted in zip(*outcomes, strict=True))
    # The tolerance is tight enough that a matrix product in 16 bits would fail.
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-4)
    return f"error {error:.1g}"


def triton_findings(sizes: ModelSizes, device: torch.device) -> Iterator[Finding]:
    """Tries every Triton kernel as a worker does, and so gives up the same ones."""
    every = (
        trials.model_trials(sizes, Rule.BLOCK, sizes.dtype)
        | trials.ngram_trials(sizes)
        | trials.suffix_trials(sizes, keeps_replies=True)
        | trials.runner_trials(has_drafter=True)
    )
    problems = trials.try_kernels(every, device)
    remedy = "A server then uses plain operators for it by itself. Report this with `check --json`."
    for title in every if choice.current() is choice.wanted() else ():
        if title in problems:
            yield Finding(f"Triton's {title}", False, problems[title], remedy)
        else:
            yield Finding(f"Triton's {title}", True, "equal")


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
