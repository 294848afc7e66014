"""`status` against fake servers that are slow, guarded, broken, or not vLLM."""

import re
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import repeat
from threading import Thread

import pytest

from vllm_ascend_spec.tools.main import main
from vllm_ascend_spec.tools.status import server
from vllm_ascend_spec.tools.status.command import summarize

ACCEPTED = "vllm:spec_decode_num_accepted_tokens_total"


@contextmanager
def answering(status, chunks, pause=0):
    """Yields the address of a local server that sends `chunks`, with 200 for the key "right"."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.headers["Authorization"] == "Bearer right" else status)
            self.end_headers()
            with suppress(ConnectionError):
                for chunk in chunks:
                    self.wfile.write(chunk.encode())
                    time.sleep(pause)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{listener.server_port}"
        finally:
            listener.shutdown()


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ((200, repeat("# vllm:\n"), 0.1), "did not finish its answer in 2 s"),
        ((200, repeat("#" * 2**20)), "over 32 MiB"),
        ((401, []), "VLLM_API_KEY"),
        ((503, []), "starting, overloaded or stopping"),
        ((502, []), "HTTP 502 (Bad Gateway)"),
        ((404, []), "the server's root"),
        ((200, ["<html>"]), "no vLLM metrics"),
        ((200, ["<html>vllm: is great</html>"]), "not in Prometheus's format"),
        ((200, [f"{ACCEPTED} +Inf\n"]), f"{ACCEPTED} is inf"),
        ((200, ["vllm:a 1\nascend_spec:draft_length NaN\n"]), "draft_length is nan"),
    ],
)
def test_status_names_the_cause(monkeypatch, capsys, answer, words):
    monkeypatch.setattr(server, "DEADLINE_SECONDS", 2 if "2 s" in words else 60)
    with answering(*answer) as address:
        assert main(["status", address]) == 2
    assert words in capsys.readouterr().err


def test_the_api_key_comes_from_a_flag_or_a_variable(monkeypatch):
    with answering(401, [f"{ACCEPTED} 3\n"]) as address:
        assert main(["status", address, "--api-key=right"]) == 0
        monkeypatch.setenv("VLLM_API_KEY", "right\n")
        assert main(["status", address]) == 0


def test_a_restart_within_the_window_is_no_negative_count():
    with pytest.raises(ValueError, match="restarted"):
        summarize(f"{ACCEPTED} 3\n", earlier=f"{ACCEPTED} 9\n")


def test_a_lookups_drafts_do_not_pass_for_the_drafters(capsys):
    metrics = f'{ACCEPTED} 30\nascend_spec:max_draft_length{{method="draft_model"}} 15\n'
    for source, drafted, accepted in (("method", 0, 0), ("lookup", 45, 30), ("prediction", 0, 0)):
        metrics += f'ascend_spec:drafts_total{{source="{source}"}} {drafted}\n'
        metrics += f'ascend_spec:accepted_drafts_total{{source="{source}"}} {accepted}\n'
    with answering(200, [metrics]) as address:
        assert main(["status", address]) == 0
    rows = re.findall(r"from (\w+) +(.*)", capsys.readouterr().out)
    assert rows == [("lookup", "30 of 45"), ("draft_model", "0 of 0")]
    assert summarize(metrics)["sources"]["lookup"] == {"drafted_tokens": 45, "accepted_tokens": 30}
