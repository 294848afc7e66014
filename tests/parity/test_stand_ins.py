"""Each stand-in gives what vLLM's own kernel gives."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.verification import DEVICE
from vllm_ascend_spec.device import audit
from vllm_ascend_spec.kernels.bookkeeping.table import STAND_INS, locate
from vllm_ascend_spec.kernels.bookkeeping.world import CASES, World
from vllm_ascend_spec.selfcheck.families import FAMILIES, LOOKUP
from vllm_ascend_spec.selfcheck.kernels import assert_same, interpretable

pytestmark = [pytest.mark.parity, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
seeds = st.integers(0, 2**31)


def upstream_of(name):
    return getattr(*locate(name)) if DEVICE.type == "cuda" else interpretable(name)


def test_every_stand_in_has_a_case():
    assert {*CASES, *LOOKUP} == set(STAND_INS)


@pytest.mark.parametrize("name", CASES)
@settings(max_examples=10)
@given(seeds)
def test_stand_in_matches_upstream(name, seed):
    with torch.device(DEVICE):
        ours = CASES[name](World(seed), STAND_INS[name].function)
        assert_same(ours, CASES[name](World(seed), upstream_of(name)))


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=15)
@given(seeds)
def test_family_of_stand_ins_matches_upstream(name, seed):
    assert_same(FAMILIES[name](seed, DEVICE, True), FAMILIES[name](seed, DEVICE, False))


@pytest.mark.skipif(DEVICE.type != "cpu", reason="the audit models an NPU on the host")
@pytest.mark.parametrize("name", CASES)
def test_stand_in_never_waits_and_keeps_to_ascends_operators(name):
    counts, function = audit.StepCounts(), STAND_INS[name].function

    class Audited:
        def __call__(self, *args, function=function, **kwargs):
            with audit.observe(counts):
                return function(*args, **kwargs)

        def __getitem__(self, grid):
            return lambda *args, **kwargs: self(*args, function=function[grid], **kwargs)

    for seed in range(3):
        CASES[name](World(seed), Audited())
    assert counts.launches and not counts.waits
