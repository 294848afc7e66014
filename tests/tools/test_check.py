"""`check`, run as a user runs it."""

import json
import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest

from tests.support.forking import user_environment
from tests.support.servers import BIN
from vllm_ascend_spec.ascend.families import FAMILIES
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
def test_check_passes_on_two_devices_and_shows_no_secret():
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
    monkeypatch.setattr(check, "_findings", lambda quick: found)
    assert main(["check"]) == 0
    assert capsys.readouterr().out.endswith("1 of 2 checks passed.\nNot tried: family Qwen3.5\n")
    assert main(["check", "--json"]) == 0
    (_, untried) = json.loads(capsys.readouterr().out)["checks"]
    assert untried["passed"] is None and "a_missing_package" in untried["detail"]
