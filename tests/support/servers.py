"""Real servers on the loopback interface."""

import json
import os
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

from tests.support import forking, vendor_engine
from tests.support.engines import NO_ESTIMATE_OF_GRAPHS
from tests.support.forking import user_environment
from vllm_ascend_spec.tools.engine_process import end_process_tree
from vllm_ascend_spec.tools.status.command import summarize

KEY = "a-test-key"
BIN = Path(sys.executable).parent
VLLM = BIN / "vllm"
SMALL = ["--dtype=float32", "--max-model-len=512", "--max-num-seqs=32", "--served-model-name=m"]
# A forked server can be given these, since nothing reads them while vLLM is imported.
_READ_LATE = {
    "ASCEND_SPEC_CONTRACTS",
    "ASCEND_SPEC_REHEARSAL",
    "ASCEND_SPEC_STARTUP_TIMING",
    "ASCEND_SPEC_STEERING",
    "MC_TCP_BIND_ADDRESS",
    vendor_engine.PATIENCE,
    vendor_engine.SHORT_CUTS,
    "VLLM_ASCEND_ENABLE_FLASHCOMM1",
    "VLLM_HOST_IP",
    "VLLM_MOONCAKE_BOOTSTRAP_PORT",
    "VLLM_SERVER_DEV_MODE",
    "VLLM_WORKER_MULTIPROC_METHOD",
}
_LONGEST_START = 600  # seconds, with a first download


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@dataclass
class Server:
    url: str
    process: "subprocess.Popen | _ForkedProcess"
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


def _run_vllm(arguments, log_file, env):
    """What the `vllm` command does, in a forked process. Its engine and workers are forked too."""
    os.environ.update({"VLLM_WORKER_MULTIPROC_METHOD": "fork"} | env)
    log = os.open(log_file, os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.argv = ["vllm", *map(str, arguments)]
    from vllm.entrypoints.cli.main import main

    main()


class _ForkedProcess:
    """Has what `running` uses of a `subprocess.Popen`."""

    def __init__(self, arguments, log_file, env):
        # A fork server with imports of its own loads no plugin, so its children may choose them.
        early = env.keys() - _READ_LATE - {"VLLM_PLUGINS"} if forking.PRELOAD in env else ()
        shared = {name: env[name] for name in sorted(early) if name not in NO_ESTIMATE_OF_GRAPHS}
        self._process = forking.fork(_run_vllm, arguments, log_file, env, **shared)
        self.pid, self.wait = self._process.pid, self._process.join

    def poll(self):
        return self._process.exitcode


@contextmanager
def running(command, port, cwd=None, forked=False, **env):
    with tempfile.NamedTemporaryFile() as log:
        if forked:
            process = _ForkedProcess(command[1:], log.name, env)
        else:
            output = {"stdout": log, "stderr": subprocess.STDOUT}
            process = subprocess.Popen(command, env=user_environment(**env), cwd=cwd, **output)
        server = Server(f"http://127.0.0.1:{port}", process, Path(log.name))
        try:
            deadline = time.monotonic() + _LONGEST_START
            while not server.is_up():
                assert process.poll() is None and time.monotonic() < deadline, server.first_error
                time.sleep(0.2)
            yield server
        except openai.APIError as error:
            error.add_note(server.first_error)
            raise
        finally:
            end_process_tree(process.pid)
            process.wait()


def serving(model, *flags, program=None, cwd=None, **env):
    """Forks the server where it can, and skips its warm-up. A test of the process itself names the
    `program`, and then all of the server's processes start as a user's do."""
    port = free_port()
    arguments = ["serve", model, "--host=127.0.0.1", f"--port={port}", *SMALL, *flags]
    forked = (
        program is None and cwd is None and (env.keys() <= _READ_LATE or forking.PRELOAD in env)
    )
    if forked:
        arguments.append('--kernel-config={"enable_jit_warmup": false}')
        env |= NO_ESTIMATE_OF_GRAPHS
        if not any("num-gpu-blocks" in flag or "kv-cache-memory" in flag for flag in flags):
            arguments.append("--num-gpu-blocks-override=160")  # Clearing the default takes seconds.
    return running([program or VLLM, *arguments], port, cwd, forked, **env)
