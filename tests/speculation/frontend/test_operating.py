"""Starting, steering and stopping a server."""

import json
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import requests

from tests.support.checkpoints import tiny
from tests.support.engines import WITHOUT_REHEARSAL
from tests.support.forking import user_environment
from tests.support.prompts import LOOPING
from tests.support.servers import KEY, VLLM, free_port, serving
from vllm_ascend_spec.tools.main import main
from vllm_ascend_spec.tools.status.command import summarize

pytestmark = pytest.mark.xdist_group("serving")
ROUTE = "/v1/speculation"


def status(server, capsys, *flags):
    code = main(["status", server.url, f"--api-key={KEY}", *flags])
    return code, "".join(capsys.readouterr())


def warnings(log):
    """Returns those that the manual does not list as harmless, but for two that are of the test's
    own making: the machine's limit on open files, and vLLM's development routes."""
    page = (Path(__file__).parents[3] / "docs/operating.md").read_text()
    section = page.partition("## Warnings at start-up")[2].partition("\n## ")[0]
    expected = ["ulimit", "Development endpoints", *re.findall(r"^\| `(.+?)`", section, re.M)]
    lines = [line for line in log.splitlines() if re.search("WARN|Warn|ERR", line)]
    return [line for line in lines if not any(words in line for words in expected)]


def test_start_up_gives_no_warning_that_the_manual_does_not_explain(server):
    assert warnings(server.start_up) == []


def test_the_development_routes_answer(server):
    assert server.post("/reset_prefix_cache", {}).ok and server.get("/server_info").ok


@pytest.mark.parametrize("route", ["/sleep", "/sleep?level=2", "/release_kv_cache_memory"])
def test_a_call_to_release_memory_is_refused_before_it_pauses_the_engine(server, route):
    answer = server.post(route, {})
    assert answer.status_code == 400 and "cannot release the device's memory" in answer.text
    assert server.get("/is_paused").json() == {"is_paused": False}
    assert server.post("/v1/completions", LOOPING).ok


def test_a_sleep_that_only_pauses_works(server):
    assert server.post("/sleep?level=0", {}).ok and server.get("/is_paused").json()["is_paused"]
    assert server.post("/wake_up?tags=scheduling", {}).ok
    assert server.post("/v1/completions", LOOPING).ok


@pytest.mark.parametrize("route", ["/checkpoint/prepare", "/start_weight_update", "/wake_up"])
def test_no_other_route_that_we_cannot_serve_leaves_the_engine_stuck(server, route):
    server.post(route, {})
    assert server.get("/is_paused").json() == {"is_paused": False}
    assert server.post("/v1/completions", LOOPING).ok


def test_the_ceiling_goes_down_to_none_and_back(server, capsys):
    def drafts_of_a_request():
        before = server.status()["drafted_tokens"]
        assert server.post("/v1/completions", LOOPING).json()["usage"]["completion_tokens"] == 60
        return server.status()["drafted_tokens"] - before

    said = "The ceiling is 0 of 7, on 1 engine(s).\n"
    assert status(server, capsys, "--ceiling=0") == (0, said)
    code, printed = status(server, capsys)
    assert code == 1 and "steered off" in printed
    assert drafts_of_a_request() == 0 and server.status()["undrafted"]["steered"] == 59
    assert status(server, capsys, "--ceiling=1")[0] == 0 and 0 < drafts_of_a_request() <= 30
    assert json.loads(status(server, capsys, "--ceiling=restore", "--json")[1])["ceiling"] == 7
    assert drafts_of_a_request() > 30 and server.get(ROUTE).json()["engines"] == {"0": 7}


def test_the_route_is_guarded_and_takes_only_a_ceiling_that_can_be(server, capsys):
    for method in ("GET", "PUT"):
        answer = requests.request(method, server.url + ROUTE, json={"ceiling": 0}, timeout=30)
        assert answer.status_code == 401
    assert main(["status", server.url, "--ceiling=0"]) == 2
    assert "VLLM_API_KEY" in capsys.readouterr().err
    for bad in ({"ceiling": -1}, {"ceiling": True}, {"ceiling": "2"}, {"length": 2}, {}):
        assert server.ask("PUT", ROUTE, bad).status_code == 400
    code, printed = status(server, capsys, "--ceiling=8")
    assert code == 2 and "Give 0 to 7" in printed and server.get(ROUTE).json()["ceiling"] == 7


def test_status_judges_a_window_apart_from_the_servers_life(server, capsys):
    server.post("/v1/completions", LOOPING)
    code, printed = status(server, capsys, "--window=0.1")
    assert code == 1 and "nothing has been decoded in this window" in printed
    server.post("/v1/completions", LOOPING | {"vllm_xargs": {"num_speculative_tokens": 0}})
    code, printed = status(server, capsys)
    assert code == 0 and re.search(r"with no drafts, opted out +\d+ steps", printed)
    with ThreadPoolExecutor() as pool:
        watching = pool.submit(status, server, capsys, "--window=3", "--json")
        while not watching.done():
            server.post("/v1/completions", LOOPING)
    assert watching.result()[0] == 0 and '"opted_out": 0' in watching.result()[1]


def test_a_windows_speedup_is_of_its_own_steps(server):
    def speedup_of(request):
        earlier = server.metrics()
        server.post("/v1/completions", request)
        return summarize(server.metrics(), earlier)["estimated_speedup"]

    assert max(speedup_of(LOOPING) or 0 for _ in range(5)) > 1.5
    assert speedup_of(LOOPING | {"vllm_xargs": {"num_speculative_tokens": 0}}) == 1
    assert summarize(*[server.metrics()] * 2)["estimated_speedup"] is None


def test_every_metric_in_the_manual_is_published(server):
    page = (Path(__file__).parents[3] / "docs/metrics.md").read_text()
    table = page.partition("| Metric | Meaning |")[2].partition("\n\n")[0]
    names = re.findall(r"`(\w+)", " ".join(row.split("|")[1] for row in table.strip().splitlines()))
    for _ in range(3):  # The estimates need some timed steps, and an empty prediction goes unused.
        server.post("/v1/completions", LOOPING | {"prediction": ""})
    published = set(re.findall(r"^ascend_spec:(\w+)", server.metrics(), re.MULTILINE))
    assert len(names) > 10 and set(names) <= published


def test_a_reply_carries_its_own_figures(server):
    reply = server.post("/v1/completions", LOOPING).json()
    figures = reply["metrics"]["speculative_decoding"]
    assert figures["num_accepted_draft_tokens"] == figures["num_draft_tokens"] > 0


@pytest.mark.slow
def test_sigterm_ends_an_open_stream_and_the_server_which_had_no_route_to_steer(capsys):
    spec = '--speculative-config={"method": "ngram", "num_speculative_tokens": 1}'
    with serving(tiny("small-vocabulary"), spec, program=VLLM, **WITHOUT_REHEARSAL) as server:
        assert warnings(server.log) == []
        code, printed = status(server, capsys, "--ceiling=0")
        assert code == 2 and "ASCEND_SPEC_STEERING=1" in printed
        endless = {"prompt": "a", "max_tokens": 500, "ignore_eos": True, "stream": True, "n": 999}
        stream = requests.post(
            f"{server.url}/v1/completions", json=endless, stream=True, timeout=30
        )
        lines = stream.iter_lines()
        next(lines)
        server.process.send_signal(signal.SIGTERM)
        began = time.monotonic()
        assert any(b'"error"' in line or b'"abort"' in line for line in list(lines))
        assert server.process.wait(timeout=30) == 0
        print(f"It ended after {time.monotonic() - began:.1f} s.")


@pytest.mark.slow
def test_a_server_whose_engine_dies_ends_with_a_failure():
    with serving(
        tiny("small-vocabulary"), "--enforce-eager", program=VLLM, **WITHOUT_REHEARSAL
    ) as server:
        children = psutil.Process(server.process.pid).children()
        next(child for child in children if "EngineCore" in child.name()).kill()
        assert server.process.wait(timeout=60) == 1


def failing_to_start(*flags, **variables):
    command = [VLLM, "serve", tiny("small-vocabulary"), *flags]
    command += ["--host=127.0.0.1", f"--port={free_port()}"]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    result = subprocess.run(command, env=user_environment(**variables), **output)
    assert result.returncode == 1, result.stdout
    return result.stdout


@pytest.mark.parametrize(
    ("flags", "variables", "words"),
    [
        (
            ["--enable-prompt-embeds", "--kv-offloading-size=1", "--block-size=16"],
            {"VLLM_USE_RUST_FRONTEND": "1"},
            [
                "cannot serve prompt embeddings (--enable-prompt-embeds). Start without it.",
                "(--kv-offloading-size). Start without it.",
                "(VLLM_USE_RUST_FRONTEND). Start without it.",
                "--block-size is 16",
                "guest mode",
            ],
        ),
        pytest.param(
            ["--spec-model=/no/such/folder", "--spec-tokens=2"],
            {},
            ["finds no config"],
            marks=pytest.mark.slow,
        ),
        pytest.param(
            [], {"ASCEND_SPEC_DEVICE": "gpu"}, ["Set it to one of"], marks=pytest.mark.slow
        ),
    ],
)
def test_every_refusal_is_printed_once_and_last_with_no_traceback(flags, variables, words):
    printed = failing_to_start(*flags, **variables)
    last = printed.partition("Cannot start. ")[2]
    assert [last.count(each) for each in words] == [1] * len(words) and "INFO" not in last, printed
    assert "Traceback" not in printed and "Loading" not in printed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--kv-cache-memory-bytes=100000"], "KV cache is needed"),
        (
            ["--worker-cls=tests.support.ablation.WithoutOperators", "-tp=2"],
            "CANN's operators are a package of their own",
        ),
    ],
    ids=["too little memory", "no operator package"],
)
def test_what_only_the_engine_or_a_worker_can_find_is_the_last_line(flags, words):
    last = failing_to_start(*flags, PYTHONPATH=".").splitlines()[-1]
    assert last.startswith("Cannot start. ") and words in last
