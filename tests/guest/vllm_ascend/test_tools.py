"""The server and our commands, as a guest of vllm-ascend's own engine."""

import json
import subprocess

import pytest

from tests.support import vendor_engine
from tests.support.forking import user_environment
from tests.support.servers import BIN
from tests.support.vendor_engine import checkpoints

pytestmark = pytest.mark.slow
SMALL = ["--max-model-len=256", "--max-num-seqs=2", "--max-num-batched-tokens=128"]
SMALL += ["--kv-cache-memory-bytes=67108864", "--dtype=float32"]


def test_sagemakers_variable_starts_a_guest_that_status_sees():
    env = {"OPTION_SPECULATIVE_CONFIG": json.dumps(checkpoints.spec("qwen3", "ngram"))}
    target = checkpoints.target("qwen3")
    with vendor_engine.serving_on_vllm_ascend(target, None, "--enforce-eager", **env) as server:
        request = {"prompt": [7], "max_tokens": 16, "logit_bias": {"5": 100}}
        server.client.completions.create(model="m", **request)
        status = server.status()
        assert "guest of vllm-ascend; method ngram; up to 3 draft tokens a step" in server.log
    assert status["speculating"] and status["method"] == "ngram"
    assert status["accepted_tokens"] == status["drafted_tokens"] and status["tokens_a_step"] > 1


def command(*arguments):
    """Returns the exit status and the report."""
    env = user_environment(**vendor_engine.environment())
    result = subprocess.run(
        [BIN / "vllm-ascend-spec", *arguments, "--json"], env=env, capture_output=True, text=True
    )
    assert result.stdout.startswith("{"), result.stdout + result.stderr
    return result.returncode, json.loads(result.stdout)


def test_check_knows_that_it_is_a_guest():
    _, report = command("check")
    found = {check["name"]: check["detail"] for check in report["checks"]}
    assert report["mode"] == "guest" and "guest of vllm-ascend" in found["platform"]
    assert "graph against eager" in found and not any(n.startswith("operator") for n in found)
    # The wheel's compiled operators need an older torch than the tests have, and check says so.
    failed = {c["name"]: c["detail"] for c in report["checks"] if c["passed"] is False}
    assert all("built for torch 2.13" in detail for detail in failed.values()), json.dumps(failed)


@pytest.mark.parametrize(
    ("hazard", "lengths"),
    [
        ([], [1, 3, None]),
        (["--scheduler-cls=vllm.v1.core.sched.async_scheduler.AsyncScheduler"], [1, 3]),
    ],
    ids=["tuned", "fixed"],
)
def test_bench_measures_a_guests_lengths(tmp_path, hazard, lengths):
    flags = ["--methods=mtp", "--extras", "--lengths=1,3", "--max-tokens=12", "--ignore-eos"]
    flags += ["--limit=1", "--rounds=1", "--plot", tmp_path / "a.png", "--enforce-eager", *SMALL]
    (prompts := tmp_path / "prompts.jsonl").write_text('{"prompt": "ABC", "category": "qa"}')
    target = checkpoints.target("deepseek")
    status, report = command("bench", target, "--prompts", prompts, *flags, *hazard)
    results = report["results"]
    assert [(r["length"], r["outputs_matched"]) for r in results] == [(n, 1) for n in lengths]
    assert status == 0 and 1 < results[0]["tokens_a_step"] <= results[1]["tokens_a_step"]
    for result in results:
        (kind,) = result["kinds"]
        assert (kind["kind"], kind["tokens_a_step"]) == ("qa", result["tokens_a_step"])


def test_bench_tries_a_lookup_and_a_list_beside_a_guests_drafter(tmp_path):
    flags = ["--methods=mtp", "--lengths=3", "--max-tokens=12", "--ignore-eos", "--limit=1"]
    flags += ["--rounds=1", "--plot", tmp_path / "a.png", "--enforce-eager", *SMALL]
    (prompts := tmp_path / "prompts.txt").write_text("ABC\nDEF\nGHI\n")
    status, report = command("bench", checkpoints.target("deepseek"), "--prompts", prompts, *flags)
    results = report["results"]
    assert status == 0 and all(each["outputs_matched"] == 1 for each in results)
    assert {each["name"] for each in results} == {"mtp", "mtp + lookup", "mtp + list"}
