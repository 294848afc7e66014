"""Huawei's compiler accepts every Triton kernel that we launch on an NPU, and keeps its meaning."""

import json
import shutil
import subprocess
import sys
from functools import cache, partial

import pytest

from tests.support import vendor
from tests.support.forking import user_environment


@cache
def with_the_vendors_compiler(module, what):
    env = user_environment(PYTHONPATH=str(vendor.compiler_folder()), CUDA_VISIBLE_DEVICES="")
    command = [sys.executable, "-m", f"tests.support.{module}", what]
    return json.loads(subprocess.check_output(command, env=env, text=True).splitlines()[-1])


lowered = partial(with_the_vendors_compiler, "lower")


@pytest.mark.parametrize(
    "what",
    [
        "verification",
        "lookups",
        "recurrent",
        pytest.param("small_vocabularies", marks=pytest.mark.slow),
        pytest.param("bookkeeping", marks=pytest.mark.slow),
    ],
)
def test_each_kernel_fits_in_60_percent_of_the_buffer_of_an_a2_and_an_a3(what):
    plans = lowered(what)
    assert {label[:2] for label in plans} == {"A2", "A3"}
    assert not {label: plan for label, plan in plans.items() if "error" in plan}
    assert all(plan["capacity"] == 192 * 1024 for plan in plans.values())
    if what == "lookups":  # no size makes another: two scans, three drafters and one ingest
        assert len(plans) == 2 * 6


def test_the_chunked_delta_rule_multiplies_on_the_matrix_cores_and_the_other_does_not():
    def count(kernel, part):
        plans = [plan for label, plan in lowered("recurrent").items() if f".{kernel} " in label]
        return {sum(n for call, n in p["calls"].items() if part in call) for p in plans}

    # Each `tl.dot` is one call. No sum over a key's elements is left to the vector cores: the two
    # in `solve_chunks` add up decays.
    assert count("solve_chunks", "mma_tile_float") == count("scan_chunks", "mma_tile_float") == {5}
    assert (count("solve_chunks", "reduce"), count("scan_chunks", "reduce")) == ({2}, {0})
    assert (count("advance_states", "mma"), count("advance_states", "reduce")) == ({0}, {2})


def test_a_kernel_that_needs_most_of_the_buffer_fails():
    errors = [plan.get("error", "") for plan in lowered("crowded").values()]
    assert any(error.startswith("within 60%") and "overflow" in error for error in errors)


def test_an_oversized_tile_fails():
    assert any("overflow" in plan.get("error", "") for plan in lowered("oversized").values())


def run_lowered(what):
    if not shutil.which("mlir-translate-19"):
        pytest.skip("needs Debian's mlir-19-tools and libmlir-19")
    return with_the_vendors_compiler("run_lowered", what)


def test_the_vendors_lowering_of_each_kernel_gives_its_torch_bodys_results_on_the_cpu():
    problems = run_lowered("all")
    assert len(problems) == 9 and problems == dict.fromkeys(problems)


def test_a_miscompiled_kernel_is_found_there():
    assert "not close" in run_lowered("miscompiled")["output gate"]
