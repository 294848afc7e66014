"""Wraps llama.cpp and transformers as engines that can take turns with ours.

Each runs in a process of its own, which is stopped between its turns.
"""

import json
import multiprocessing
import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

import psutil
import requests
import torch

from vllm_ascend_spec.tools.bench.records import Load, Timing

_TURN_SECONDS = 0.1
# Takes a prompt and max_tokens, and yields the reply's tokens as they are generated.
Stream = Callable[[list[int], int], Iterator[list[int]]]


class Peer:
    """Another engine, with the methods that `turns.one_round` calls. It is greedy, at batch 1."""

    def __init__(self, pid: int, stream: Stream) -> None:
        self._process = psutil.Process(pid)
        self._stream = stream
        self._process.suspend()

    def begin(self, load: Load, length: None) -> None:
        self._timing = Timing()
        self._shares = self._decode(load.prompts, load.sampling["max_tokens"])

    def turn(self) -> float:
        share = 0.0
        start = time.perf_counter()
        self._process.resume()
        while share < 1 and time.perf_counter() < start + _TURN_SECONDS:
            share = next(self._shares, 1.0)
        self._process.suspend()
        self._timing.seconds += time.perf_counter() - start
        return share

    def finish(self) -> Timing:
        return self._timing

    def _decode(self, prompts: list[list[int]], max_tokens: int) -> Iterator[float]:
        """Yields the share of the work that is done, which stays below 1, after each output."""
        for done, prompt in enumerate(prompts):
            self._timing.replies.append(reply := [])
            for tokens in self._stream(prompt, max_tokens):
                reply += tokens
                self._timing.tokens += len(tokens)
                yield (done + len(reply) / (max_tokens + 1)) / len(prompts)


@contextmanager
def llama_cpp(program: str, model: str, *flags: str) -> Iterator[Peer]:
    """Starts llama.cpp's server, `program`, on a GGUF model and a free local port."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address = f"http://127.0.0.1:{port}"
    threads = str(torch.get_num_threads())
    command = [program, "-m", model, "--port", str(port), "-t", threads, "-c", "1024", "-np", "1"]

    def stream(prompt: list[int], max_tokens: int) -> Iterator[list[int]]:
        body = {"prompt": prompt, "n_predict": max_tokens, "temperature": 0}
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


def _serve_transformers(
    pipe: Connection, model: str, drafter: str | None, options: dict[str, Any]
) -> None:
    from transformers import AutoModelForCausalLM
    from transformers.generation.streamers import BaseStreamer

    class Sender(BaseStreamer):
        def put(self, value: torch.Tensor) -> None:
            pipe.send(value.flatten().tolist())

        def end(self) -> None:
            pipe.send(None)

    def load(folder: str) -> Any:
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)

    target = load(model)
    options |= {"assistant_model": drafter and load(drafter), "streamer": Sender()}
    pipe.send("ready")
    while True:
        prompt, max_tokens = pipe.recv()
        inputs = torch.tensor([prompt])
        mask = torch.ones_like(inputs)
        target.generate(
            inputs, attention_mask=mask, max_new_tokens=max_tokens, do_sample=False, **options
        )


@contextmanager
def transformers(model: str, drafter: str | None = None, **options: Any) -> Iterator[Peer]:
    """Starts transformers in a child process. `options` are passed to `generate`."""

    def stream(prompt: list[int], max_tokens: int) -> Iterator[list[int]]:
        pipe.send((prompt, max_tokens))
        pipe.recv()  # a streamer is given the prompt first
        return iter(pipe.recv, None)

    context = multiprocessing.get_context("forkserver")
    pipe, child_pipe = context.Pipe()
    process = context.Process(
        target=_serve_transformers, args=(child_pipe, model, drafter, options)
    )
    process.start()
    child_pipe.close()
    try:
        pipe.recv()
        assert process.pid is not None
        yield Peer(process.pid, stream)
    finally:
        process.kill()
        process.join()
