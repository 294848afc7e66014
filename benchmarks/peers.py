"""One request at a time on SmolLM2-1.7B in 16 bits, beside transformers and llama.cpp."""

import argparse
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import requests
import torch
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM

from benchmarks import engines, work
from benchmarks.decoding import WORK, methods
from tests.support.checkpoints import smol
from tests.support.references import tokenizer
from vllm_ascend_spec.timing.records import Timing

TOKENS = 48  # some peers are slow
Generate = Callable[[list[list[int]], int], Timing]  # prompts, the most tokens of a reply
Contenders = dict[tuple[str, str], AbstractContextManager[Generate]]  # by work and name


def _since(start: float, reply: list[int]) -> Timing:
    return Timing(time.perf_counter() - start, len(reply), [reply])


@contextmanager
def ours(model: str, spec: dict[str, Any] | None = None) -> Iterator[Generate]:
    with engines.start(model, {"ours": spec}) as started:
        yield lambda prompts, most: engines.run(started, prompts, max_tokens=most)["ours"]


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
        return _since(start, output[0, inputs.shape[1] :].tolist())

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
        return _since(start, answer["tokens"])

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


def contenders(llama_cpp_files: list[str] | None) -> Contenders:
    target, small = smol("1.7B"), smol("135M")
    found: Contenders = {
        ("chat", "ours, plain"): ours(target),
        ("chat", "ours, drafter"): ours(target, methods("chat")["draft_model"]),
        ("edit", "ours, lookup"): ours(target, methods("edit")["ngram"]),
    }
    if llama_cpp_files:
        program, large, drafter = llama_cpp_files
        lookup = ("--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", "3")
        lookup += ("--spec-ngram-simple-size-m", "15")
        drafting = ("--spec-type", "draft-simple", "-md", drafter, "--spec-draft-n-max", "5")
        found["chat", "llama.cpp, plain"] = llama_cpp(program, large)
        found["chat", "llama.cpp, drafter"] = llama_cpp(program, large, *drafting)
        found["edit", "llama.cpp, lookup"] = llama_cpp(program, large, *lookup)
    found["chat", "transformers, plain"] = transformers(target)
    found["chat", "transformers, drafter"] = transformers(target, small)
    found["edit", "transformers, lookup"] = transformers(target, prompt_lookup_num_tokens=10)
    return found


def draw(results: dict[str, dict[str, Timing]], path: Path) -> None:
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    for axes, (kind, timings) in zip(figure.subplots(1, 2), results.items(), strict=True):
        speeds = [timing.speed for timing in timings.values()]
        colours = ["C0" if timing.decode_steps else "silver" for timing in timings.values()]
        axes.bar_label(axes.barh(list(timings), speeds, color=colours), fmt=" %.1f")
        axes.set(title=kind, xlabel="tokens a second")
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", nargs=3, metavar=("SERVER", "TARGET.gguf", "DRAFTER.gguf"))
    parser.add_argument("--plot", type=Path)
    options, encode = parser.parse_args(), tokenizer().encode
    results: dict[str, dict[str, Timing]] = {kind: {} for kind in WORK}
    print("| Work | Contender | Tokens/s | Same tokens as ours |\n" + "|---" * 4 + "|")
    for (kind, name), contender in contenders(options.llama_cpp).items():
        prompts, _ = WORK[kind]
        with contender as generate:
            generate([encode(work.FRESH[0])], 12)  # warm-up
            timing = results[kind][name] = generate([encode(prompts[0])], TOKENS)
        same = timing.replies == next(iter(results[kind].values())).replies
        print(f"| {kind} | {name} | {timing.speed:.1f} | {same} |", flush=True)
    if options.plot:
        draw(results, options.plot)


if __name__ == "__main__":
    main()
