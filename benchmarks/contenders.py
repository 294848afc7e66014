"""Everything that the benchmarks time, behind one interface. All decode greedily."""

import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import requests
import torch
from transformers import AutoModelForCausalLM

from tests.support import inside
from tests.support.engines import Engine


class Timing(NamedTuple):
    seconds: float  # prefill included
    replies: list[list[int]]
    tokens_a_step: float | None = None
    decode_seconds: float = 0.0  # after the first token

    @property
    def tokens(self) -> int:
        return sum(map(len, self.replies))


Generate = Callable[[list[list[int]], int], Timing]  # prompts, the most tokens of a reply


def _timed(llm: Any, prompts: list[list[int]], max_tokens: int, ignore_eos: bool) -> Timing:
    from vllm import SamplingParams

    def accepted() -> int:
        name = "vllm:spec_decode_num_accepted_tokens"
        return sum(metric.value for metric in llm.get_metrics() if metric.name == name)

    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=ignore_eos)
    if speculator := inside.runner(llm).speculator:
        speculator.reset_state()  # suffix decoding must not know the answer from a round before
    before, start = accepted(), time.perf_counter()
    outputs = llm.generate([{"prompt_token_ids": p} for p in prompts], params, use_tqdm=False)
    seconds = time.perf_counter() - start
    inside.drain(llm)
    replies = [list(output.outputs[0].token_ids) for output in outputs]
    decoded = sum(len(reply) - 1 for reply in replies)
    steps, times = max(decoded - (accepted() - before), 1), outputs[0].metrics
    return Timing(seconds, replies, decoded / steps, times.last_token_ts - times.first_token_ts)


@contextmanager
def ours(
    model: str, spec: dict[str, Any] | None = None, ignore_eos: bool = False, **own: Any
) -> Iterator[Generate]:
    options = {"dtype": "bfloat16", "enable_prefix_caching": False, "max_num_seqs": 32} | own
    with Engine(model, spec, async_scheduling=None, **options) as engine:
        yield lambda prompts, max_tokens: engine.run(_timed, prompts, max_tokens, ignore_eos)


@contextmanager
def transformers(model: str, drafter: str | None = None, **options: Any) -> Iterator[Generate]:
    def load(folder: str) -> Any:
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)

    target = load(model)
    if drafter:
        options["assistant_model"] = load(drafter)

    def generate(prompts: list[list[int]], max_tokens: int) -> Timing:
        inputs, start = torch.tensor(prompts), time.perf_counter()
        mask = torch.ones_like(inputs)
        output = target.generate(
            inputs, attention_mask=mask, max_new_tokens=max_tokens, do_sample=False, **options
        )
        return Timing(time.perf_counter() - start, output[:, inputs.shape[1] :].tolist())

    yield generate


@contextmanager
def llama_cpp(program: str, model: str, *flags: str) -> Iterator[Generate]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address, threads = f"http://127.0.0.1:{port}", str(torch.get_num_threads())
    command = [program, "-m", model, "--port", str(port), "-t", threads, "-c", "1024", "-np", "1"]

    def generate(prompts: list[list[int]], max_tokens: int) -> Timing:
        (prompt,), start = prompts, time.perf_counter()
        body = {"prompt": prompt, "n_predict": max_tokens, "temperature": 0}
        body |= {"cache_prompt": False, "return_tokens": True}
        answer = requests.post(f"{address}/completion", json=body, timeout=900).json()
        return Timing(time.perf_counter() - start, [answer["tokens"]])

    server = subprocess.Popen([*command, "--log-disable", *flags], stderr=subprocess.DEVNULL)
    try:
        while server.poll() is None:
            with suppress(requests.ConnectionError):
                if requests.get(f"{address}/health", timeout=10).ok:
                    break
            time.sleep(0.5)
        else:
            raise RuntimeError(f"{program} ended with status {server.returncode}")
        yield generate
    finally:
        server.kill()
        server.wait()
