"""Huawei's compiler accepts every Triton kernel that we launch on an NPU."""

import json
import subprocess
import sys

import pytest

from tests.support import vendor
from tests.support.forking import user_environment


def lowered(what):
    env = user_environment(PYTHONPATH=str(vendor.compiler_folder()), CUDA_VISIBLE_DEVICES="")
    command = [sys.executable, "-m", "tests.support.lower", what]
    return json.loads(subprocess.check_output(command, env=env, text=True).splitlines()[-1])


@pytest.mark.parametrize(
    "what",
    [
        "verification",
        "lookups",
        "delta_rule",
        pytest.param("small_vocabularies", marks=pytest.mark.slow),
        pytest.param("bookkeeping", marks=pytest.mark.slow),
    ],
)
def test_each_kernel_fits_the_buffer_of_an_a2_and_an_a3(what):
    plans = lowered(what)
    assert {label[:2] for label in plans} == {"A2", "A3"}
    assert not {label: plan for label, plan in plans.items() if "error" in plan}
    assert all(plan["used"] <= plan["capacity"] == 192 * 1024 for plan in plans.values())
    if what == "lookups":  # no size makes another: two scans, three drafters and one ingest
        assert len(plans) == 2 * 6
    print(f"{len(plans)} plans, at most {max(plan['used'] for plan in plans.values())} bytes")


def test_an_oversized_tile_fails():
    assert any("overflow" in plan.get("error", "") for plan in lowered("oversized").values())
