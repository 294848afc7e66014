"""Real servers on the loopback interface."""

import json
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partialmethod
from pathlib import Path

import openai
import requests

from tests.support.engines import user_environment
from vllm_ascend_spec.tools.bench.engine_process import end_process_tree
from vllm_ascend_spec.tools.status.command import summarize

KEY = "a-test-key"
BIN = Path(sys.executable).parent
SMALL = ["--dtype=float32", "--max-model-len=512", "--max-num-seqs=32", "--served-model-name=m"]
_LONGEST_START = 600  # seconds, with a first download


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    log_file: Path

    @property
    def client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0)

    @property
    def log(self):
        return self.log_file.read_text()

    @property
    def first_error(self):
        """With what led up to it, since a rank may fail because another has died."""
        start = self.log.find("Traceback")
        return self.log[max(0, start - 2000) : start + 30000] if start >= 0 else self.log[-6000:]

    def ask(self, method, route, body=None):
        headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
        data = None if body is None else json.dumps(body)  # which lets NaN through
        return requests.request(method, self.url + route, data=data, headers=headers, timeout=300)

    get = partialmethod(ask, "GET")
    post = partialmethod(ask, "POST")

    def metrics(self):
        return requests.get(f"{self.url}/metrics", timeout=30).text

    def status(self):
        return summarize(self.metrics())

    def is_up(self):
        with suppress(requests.ConnectionError, requests.Timeout):
            return requests.get(f"{self.url}/health", timeout=30).ok


@contextmanager
def running(command, port, cwd=None, **env):
    with tempfile.NamedTemporaryFile() as log:
        output = {"stdout": log, "stderr": subprocess.STDOUT}
        process = subprocess.Popen(command, env=user_environment(**env), cwd=cwd, **output)
        server = Server(f"http://127.0.0.1:{port}", process, Path(log.name))
        try:
            deadline = time.monotonic() + _LONGEST_START
            while not server.is_up():
                assert process.poll() is None and time.monotonic() < deadline, server.first_error
                time.sleep(0.5)
            yield server
        except openai.APIError as error:
            error.add_note(server.first_error)
            raise
        finally:
            end_process_tree(process.pid)
            process.wait()


def serving(model, *flags, program=BIN / "vllm", cwd=None, **env):
    port = free_port()
    command = [program, "serve", model, "--host=127.0.0.1", f"--port={port}", *SMALL, *flags]
    return running(command, port, cwd, **env)
