"""`check` and `bench`, run as a user runs them."""

import json
import shlex
import subprocess
import sys

import pytest

from tests.support.checkpoints import tiny
from tests.support.engines import user_environment
from tests.support.servers import BIN
from vllm_ascend_spec.catalog.families import FAMILIES
from vllm_ascend_spec.catalog.methods import Method
from vllm_ascend_spec.cli import bench
from vllm_ascend_spec.operators.table import OPERATORS

SPOILT_CHECK = """
import sys
from vllm_ascend_spec.cli import main
from vllm_ascend_spec.operators.rms_norm import rms_norm
right = rms_norm.on_host
rms_norm.on_host = lambda *args: right(*args) * 1.05
sys.exit(main(["check", "--quick"]))
"""


def run(*command, **env):
    return subprocess.run(command, env=user_environment(**env), capture_output=True, text=True)


def test_check_passes_and_shows_no_secret():
    result = run(BIN / "vllm-ascend-spec", "check", "--json", HF_TOKEN="hf_secret")
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(result.stdout)
    names = {check["name"] for check in report["checks"]}
    assert {"vLLM", "kernel verify (block)", "graph against eager"} <= names
    assert {name.split()[1] for name in names if name.startswith("operator")} == set(OPERATORS)
    assert {f"method {method}" for method in Method} <= names
    assert {f"family {family.name}" for family in FAMILIES.values()} <= names
    assert "not compared" not in result.stdout
    assert report["mode"] == "alone" and not any("collectives" in name for name in names)
    assert report["passed"] and "hf_secret" not in result.stdout + result.stderr


@pytest.mark.slow
def test_check_covers_the_link_between_two_devices():
    result = run(BIN / "vllm-ascend-spec", "check", "--json", HOST_VISIBLE_DEVICES="0,1")
    assert result.returncode == 0, result.stdout + result.stderr
    names = {check["name"] for check in json.loads(result.stdout)["checks"]}
    assert {"collectives (gloo)", "generation on two devices"} <= names


@pytest.mark.slow
def test_check_names_a_link_that_is_broken():
    broken = {"HOST_VISIBLE_DEVICES": "0,1", "GLOO_SOCKET_IFNAME": "missing0"}
    result = run(BIN / "vllm-ascend-spec", "check", "--quick", **broken)
    assert result.returncode == 1 and "missing0" in result.stdout
    assert result.stdout.endswith("checks passed.\nFailed: collectives (gloo)\n")


def test_check_names_an_operator_that_is_wrong():
    result = run(sys.executable, "-c", SPOILT_CHECK)
    assert result.returncode == 1 and "Remedy" in result.stdout
    assert result.stdout.endswith("checks passed.\nFailed: operator rms_norm\n")


@pytest.mark.slow
def test_bench_measures_each_method_and_length(tmp_path):
    (tmp_path / "prompts.txt").write_text("One\r\nTwo\r\n", "utf-16")
    flags = ["--prompts", tmp_path / "prompts.txt", "--plot", tmp_path / "plot.png", "--json"]
    flags += ["--methods", "--drafter", tiny("llama"), "--lengths=1,3", "--max-tokens=13"]
    result = run(BIN / "vllm-ascend-spec", "bench", tiny("llama"), *flags)
    assert result.returncode == 0 and "2 of 2 prompts" in result.stderr, result.stderr
    one, three, tuned = json.loads(result.stdout)["results"]
    assert (one["tokens_a_step"], three["tokens_a_step"], tuned["length"]) == (2, 4, None)
    assert three["acceptance_by_position"] == [1, 1, 1] and tuned["outputs_matched"] == 2
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_bench_ends_with_the_flag_to_paste_or_says_not_to_speculate(capsys):
    def result(length, speedup):
        return bench.Result("ngram", length, speedup, 9, 2, [0.5], 1, {"length": length})

    results = [result(4, 1.52), result(None, 1.5)]
    bench._print(results, bench.recommend(results), 6, 1, "plot.png")
    flag, value = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert (flag, json.loads(value)) == ("--speculative-config", {"length": None})
    assert bench.recommend([result(4, 1.7), result(None, 1.5)]).length == 4
    assert bench.recommend([result(4, 0.8), result(None, 0.99)]) is None
