"""Starting, steering and stopping a server."""

import json
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from tests.support.checkpoints import tiny
from tests.support.engines import AS_USERS_RUN_THE_HOST, user_environment
from tests.support.servers import BIN, KEY, free_port, serving
from vllm_ascend_spec.cli import main

pytestmark = pytest.mark.xdist_group("serving")
ROUTE = "/v1/speculation"
LOOPING = {"prompt": [5] * 9, "max_tokens": 60, "logit_bias": {"5": 100}, "temperature": 0}


def status(server, capsys, *flags):
    code = main(["status", server.url, f"--api-key={KEY}", *flags])
    return code, "".join(capsys.readouterr())


def warnings(log):
    """But for those about the machine's limit on open files, and vLLM's development routes."""
    lines = [line for line in log.splitlines() if re.search("WARN|Warn|ERR", line)]
    return [line for line in lines if not re.search("ulimit|Development endpoints", line)]


def test_start_up_warns_only_of_what_the_user_set(server):
    assert warnings(server.start_up) == []


def test_the_development_routes_answer(server):
    assert server.post("/reset_prefix_cache", {}).ok and server.get("/server_info").ok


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


def test_a_reply_carries_its_own_figures(server):
    reply = server.post("/v1/completions", LOOPING).json()
    figures = reply["metrics"]["speculative_decoding"]
    assert figures["num_accepted_draft_tokens"] == figures["num_draft_tokens"] > 0


@pytest.mark.slow
def test_sigterm_ends_an_open_stream_and_the_server_which_had_no_route_to_steer(capsys):
    spec = '--speculative-config={"method": "ngram", "num_speculative_tokens": 1}'
    with serving(tiny("small-vocabulary"), spec, **AS_USERS_RUN_THE_HOST) as server:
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
        server.process.wait(timeout=30)
        print(f"It ended after {time.monotonic() - began:.1f} s.")


@pytest.mark.parametrize(
    ("flags", "variables", "words"),
    [
        (["--enable-lora"], {}, "cannot serve LoRA (--enable-lora). Start without it."),
        pytest.param(
            ["--spec-model=/no/such/folder", "--spec-tokens=2"],
            *({}, "finds no config"),
            marks=pytest.mark.slow,
        ),
        pytest.param([], {"ASCEND_SPEC_DEVICE": "gpu"}, "Set it to one of", marks=pytest.mark.slow),
    ],
)
def test_a_refusal_is_the_last_thing_printed_and_has_no_traceback(flags, variables, words):
    command = [BIN / "vllm", "serve", tiny("small-vocabulary"), *flags]
    command += ["--host=127.0.0.1", f"--port={free_port()}"]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    result = subprocess.run(command, env=user_environment(**variables), **output)
    last = result.stdout.partition("Cannot start. ")[2]
    assert result.returncode == 1 and words in last and "INFO" not in last, result.stdout
    assert "Traceback" not in result.stdout and "Loading" not in result.stdout
