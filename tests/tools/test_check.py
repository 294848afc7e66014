"""`check`, run as a user runs it."""

import argparse
import json
import subprocess
import sys
from dataclasses import replace
from functools import partial
from importlib.metadata import version

import pytest

from benchmarks.first_run import report_with
from benchmarks.step import ASSUMED_COSTS
from tests.support.forking import user_environment
from tests.support.servers import BIN
from tests.support.simulated_devices import NPU, as_reported
from vllm_ascend_spec.ascend.families import FAMILIES
from vllm_ascend_spec.ascend.ops.forms import JOBS
from vllm_ascend_spec.ascend.ops.operators.table import OPERATORS
from vllm_ascend_spec.speculation.catalog import Method
from vllm_ascend_spec.tools.check import Finding, attempt, generation
from vllm_ascend_spec.tools.check import command as check
from vllm_ascend_spec.tools.main import main

# Runs `check` with an operator whose results are 5% too large.
SPOILT_CHECK = """
import sys
from vllm_ascend_spec.tools.main import main
from vllm_ascend_spec.ascend.ops.operators.rms_norm import rms_norm
right = rms_norm.on_cpu
rms_norm.on_cpu = lambda *args: right(*args) * 1.05
sys.exit(main(["check", "--quick"]))
"""


def run(*command, **env):
    return subprocess.run(command, env=user_environment(**env), capture_output=True, text=True)


@pytest.mark.slow
def test_check_passes_on_two_devices_and_shows_no_secret(tmp_path):
    variables = {"HOST_VISIBLE_DEVICES": "0,1", "HF_TOKEN": "hf_secret"}
    result = run(BIN / "vllm-ascend-spec", "check", "--json", **variables)
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(result.stdout)
    names = {each["name"] for each in report["checks"]}
    assert {"vLLM", "kernel verify (block)", "graph against eager"} <= names
    assert {name.split()[1] for name in names if name.startswith("operator")} == set(OPERATORS)
    assert {f"method {method}" for method in Method} | {"method dflash (DFlash2)"} <= names
    assert {f"family {family.name}" for family in FAMILIES.values()} <= names
    assert all(f"{name}: ok" in result.stderr for name in names)  # its progress
    assert all(each["passed"] for each in report["checks"])
    assert "supports_pp" not in result.stderr
    assert {"collectives (gloo)", "generation on two devices"} <= names
    assert report["mode"] == "alone"
    assert report["passed"] and "hf_secret" not in result.stdout + result.stderr
    lengths = {step["draft_length"] for step in report["steps"]["times"] if step["ms"] > 0}
    assert lengths == {0, 1, 2, 3, 4, 5, 7}
    (tmp_path / "report.json").write_text(result.stdout)
    options = ["--report", tmp_path / "report.json", "--methods=ngram", "--requests=1"]
    estimated = run(sys.executable, "-m", "benchmarks.step", *options).stdout
    assert f"adds {report['costs']['launch_ms']:.2g} ms a launch" in estimated
    assert "measured these costs on: host CPU" in estimated
    simulated, times = as_reported(NPU, report), report["steps"]["times"]
    assert simulated.forward(3, 0) == times[2]["ms"] != NPU.forward(3, 0)
    assert simulated.eager_launches == times[-1]["ms"]


def test_a_quick_report_has_the_stack_each_form_and_the_costs(tmp_path):
    result = run(BIN / "vllm-ascend-spec", "check", "--quick", "--json")
    report = json.loads(result.stdout)
    assert report["passed"] and report["stack"]["vllm"] == version("vllm")
    assert "host CPU" in report["stack"]["device"] and report["stack"]["driver"] is None
    forms = {each["job"]: each for each in report["forms"]}
    assert JOBS.keys() - forms.keys() == {"cutoffs", "recurrent_prompts"}  # These need Triton.
    for name, each in forms.items():
        assert tuple(each["ms"]) == JOBS[name].forms and each["chosen"] in each["ms"]
        assert min(each["ms"].values()) > 0 and each["agreement"] in ("same", "rounded")
    assert report["costs"].keys() == ASSUMED_COSTS.keys() and min(report["costs"].values()) > 0
    (tmp_path / "quick.json").write_text(result.stdout, "utf-16")  # as PowerShell saves it
    assert report_with("costs")(tmp_path / "quick.json") == report
    with pytest.raises(argparse.ArgumentTypeError, match=r"has no steps.*without --quick"):
        report_with("steps")(tmp_path / "quick.json")


@pytest.mark.slow
def test_check_tries_each_triton_kernel_and_times_their_forms():
    result = run(
        BIN / "vllm-ascend-spec", "check", "--quick", "--json", ASCEND_SPEC_KERNELS="triton"
    )
    report = json.loads(result.stdout)
    assert report["passed"], result.stdout
    assert sum(each["name"].startswith("Triton's") for each in report["checks"]) == 20
    assert {each["job"] for each in report["forms"]} == JOBS.keys()


@pytest.mark.slow
def test_check_names_a_link_that_is_broken():
    broken = {"HOST_VISIBLE_DEVICES": "0,1", "GLOO_SOCKET_IFNAME": "missing0"}
    result = run(BIN / "vllm-ascend-spec", "check", "--quick", **broken)
    assert result.returncode == 1 and "missing0" in result.stdout
    assert result.stdout.endswith("checks passed.\nFailed: collectives (gloo)\n")


def test_check_names_an_operator_that_is_wrong():
    result = run(sys.executable, "-c", SPOILT_CHECK)
    assert result.returncode == 1 and "Remedy" in result.stdout
    assert "collectives" not in result.stdout  # There is one device.
    assert result.stdout.endswith("checks passed.\nFailed: operator rms_norm\n")


def test_what_could_not_be_tried_is_neither_passed_nor_failed(monkeypatch, capsys):
    qwen = "Qwen3_5ForCausalLM"
    monkeypatch.setitem(FAMILIES, qwen, replace(FAMILIES[qwen], needs="a_missing_package"))
    lossless = partial(
        generation._GenerationChecks(None, None).lossless, qwen, Method.MTP, eager=False
    )
    found = [Finding("stack", True, ""), attempt("family Qwen3.5", "", lossless)]
    monkeypatch.setattr(check, "_findings", lambda *options: found)
    assert main(["check"]) == 0
    assert capsys.readouterr().out.endswith("1 of 2 checks passed.\nNot tried: family Qwen3.5\n")
    assert main(["check", "--json"]) == 0
    (_, untried) = json.loads(capsys.readouterr().out)["checks"]
    assert untried["passed"] is None and "a_missing_package" in untried["detail"]
