"""Checks that each torch fallback gives the same results as vLLM's own kernel."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.verification import DEVICE
from vllm_ascend_spec.ascend.ops.choice import Kernels
from vllm_ascend_spec.ascend.ops.fallbacks.sample_state import SampleState
from vllm_ascend_spec.ascend.ops.fallbacks.table import FALLBACKS, JOINT_SAMPLES
from vllm_ascend_spec.ascend.runtime.emulator import audit, plain_operators
from vllm_ascend_spec.ascend.trials.comparison import assert_same
from vllm_ascend_spec.tools.check.kernels import interpretable

pytestmark = [pytest.mark.parity, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
seeds = st.integers(0, 2**31)
CASES = {name: each.run_on_sample for name, each in FALLBACKS.items() if each.run_on_sample}


def upstream_of(name):
    return getattr(*FALLBACKS[name].place) if DEVICE.type == "cuda" else interpretable(name)


def test_every_fallback_has_sample_inputs_or_a_joint_sample():
    assert {name.split(".")[1] for name in FALLBACKS.keys() - CASES} <= set(JOINT_SAMPLES)


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=10)
@given(seeds)
def test_fallback_matches_upstream(name, seed):
    with torch.device(DEVICE):
        ours = CASES[name](SampleState(seed), FALLBACKS[name])
        assert_same(ours, CASES[name](SampleState(seed), upstream_of(name)))


@pytest.mark.parametrize("name", JOINT_SAMPLES)
@settings(max_examples=8 if DEVICE.type == "cpu" else 15)
@given(seeds)
def test_family_of_fallbacks_matches_upstream(name, seed):
    wanted = JOINT_SAMPLES[name](seed, DEVICE, Kernels.REFERENCE)
    for kernels in (Kernels.TORCH, Kernels.TRITON):
        assert_same(JOINT_SAMPLES[name](seed, DEVICE, kernels), wanted)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="the audit models an NPU on the CPU back end")
@pytest.mark.parametrize("name", CASES)
def test_fallback_never_waits_and_keeps_to_ascends_operators(name, monkeypatch):
    monkeypatch.setattr(plain_operators, "unlisted", set())
    counts = audit.StepCounts()
    function = FALLBACKS[name]

    class Audited:
        """Audits the fallback alone, without the code that builds its sample inputs."""

        def __call__(self, *args, function=function, **kwargs):
            with torch.inference_mode(), audit.observe(counts):
                return function(*args, **kwargs)

        def __getitem__(self, grid):
            return lambda *args, **kwargs: self(*args, function=function[grid], **kwargs)

    for seed in range(3):
        CASES[name](SampleState(seed), Audited())
    assert counts.launches and not counts.waits and not plain_operators.unlisted
