"""Wraps llama.cpp's server as an engine that takes turns with ours, and is stopped in between."""

import json
import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import requests
import torch

from vllm_ascend_spec.tools.bench.records import Load, Timing

_TURN_SECONDS = 0.1
# Takes a prompt and a load's `sampling`, and yields the reply's tokens as they are generated.
Stream = Callable[[list[int], dict[str, Any]], Iterator[list[int]]]


class Peer:
    """Another engine, with the methods of `rounds.Timed`. It is greedy, at batch 1."""

    def __init__(self, pid: int, stream: Stream) -> None:
        self._process = psutil.Process(pid)
        self._stream = stream
        self._process.suspend()

    def begin(self, load: Load, length: None) -> None:
        self._timing = Timing()
        self._shares = self._decode(load)

    def turn(self) -> float:
        share = 0.0
        began = time.perf_counter()
        self._process.resume()
        while share < 1 and time.perf_counter() < began + _TURN_SECONDS:
            share = next(self._shares, 1.0)
        self._process.suspend()
        self._timing.seconds += time.perf_counter() - began
        return share

    def finish(self) -> Timing:
        return self._timing

    def _decode(self, load: Load) -> Iterator[float]:
        """Yields the share of the work that is done, which stays below 1, after each output."""
        for done, prompt in enumerate(load.prompts):
            self._timing.replies.append(reply := [])
            for tokens in self._stream(prompt, load.sampling):
                reply += tokens
                self._timing.tokens += len(tokens)
                yield (done + len(reply) / (load.sampling["max_tokens"] + 1)) / load.requests


@contextmanager
def start(program: Path, model: Path, *flags: str) -> Iterator[Peer]:
    """Starts llama.cpp's server, `program`, on a GGUF model and a free local port."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address = f"http://127.0.0.1:{port}"
    threads = str(torch.get_num_threads())
    command = [str(program), "-m", str(model), "--host", "127.0.0.1", "--port", str(port)]
    command += ["-t", threads, "-c", "1024", "-np", "1"]

    def stream(prompt: list[int], sampling: dict[str, Any]) -> Iterator[list[int]]:
        body = {"prompt": prompt, "n_predict": sampling["max_tokens"], "temperature": 0}
        body |= {"cache_prompt": False, "stream": True}
        with requests.post(f"{address}/completion", json=body, stream=True, timeout=900) as answer:
            answer.raise_for_status()
            for line in answer.iter_lines(chunk_size=None):
                if line.startswith(b"data:"):
                    yield json.loads(line.removeprefix(b"data:"))["tokens"]

    # Its weights go in huge pages, as ours do. A mapped file is much slower in a virtual machine.
    command += ["--load-mode", "none", "--log-disable", *flags]
    huge_pages = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    server = subprocess.Popen(command, env=huge_pages, stderr=subprocess.DEVNULL)
    try:
        while server.poll() is None:
            with suppress(requests.ConnectionError):
                if requests.get(f"{address}/health", timeout=10).ok:
                    break
            time.sleep(0.5)
        else:
            raise RuntimeError(f"{program} ended with status {server.returncode}")
        yield Peer(server.pid, stream)
    finally:
        server.kill()
        server.wait()
