"""Measures what speculation costs when it cannot help, with the same scheduling throughout."""

import argparse
from pathlib import Path

from benchmarks import engines, work
from tests.support import checkpoints
from tests.support.checkpoints import smol
from tests.support.references import tokenizer

REPLIES = {"max_tokens": 32, "ignore_eos": True}
REQUESTS = [1, 8, 32]
ROUNDS = {"1.7B": {1: 8, 8: 9, 32: 3}, "360M": {1: 24, 8: 6, 32: 9}}  # by the number of requests
SCHEDULING = {"asynchronous": "--async-scheduling", "synchronous": "--no-async-scheduling"}


def useless_drafter() -> str:
    """Returns a model that costs as much as SmolLM2-135M, but drafts the least likely token."""

    def build(folder: Path) -> None:
        config, weights = checkpoints.read(smol("135M"))
        weights["model.norm.weight"] *= -1
        checkpoints.write(folder, config, weights)

    return checkpoints.cached_folder("useless", build)


def _print_rows(model: str, scheduling: str, counts: list[int]) -> None:
    specs = {
        "plain": None,
        "useless drafter": {"model": useless_drafter(), "num_speculative_tokens": 5},
        "n-gram, no repeats": {"method": "ngram", "num_speculative_tokens": 5},
    }
    prompts = [tokenizer().encode(prompt) for prompt in work.FRESH]
    with engines.start(smol(model), specs, SCHEDULING[scheduling]) as started:
        engines.run(started, prompts[-1:], **REPLIES)  # warm-up
        for count in counts:
            rounds = ROUNDS[model][count]
            batches = [(prompts * rounds)[i * count : (i + 1) * count] for i in range(rounds)]
            runs = [engines.run(started, batch, count, **REPLIES) for batch in batches]
            plain, *others = ([run[name] for run in runs] for name in started)
            cells = [model, scheduling, count, rounds, f"{engines.speed(plain):.1f}"]
            cells += [engines.ratio(other, plain) for other in others]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=ROUNDS, default=list(ROUNDS))
    parser.add_argument("--scheduling", choices=SCHEDULING, default="asynchronous")
    parser.add_argument("--requests", nargs="+", type=int, choices=REQUESTS, default=REQUESTS)
    arguments = parser.parse_args()
    headings = ["SmolLM2", "Scheduling", "Requests", "Rounds", "Plain, tokens/s"]
    headings += ["Useless drafter", "N-gram, no repeats"]
    print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    for model in arguments.models:
        _print_rows(model, arguments.scheduling, arguments.requests)


if __name__ == "__main__":
    main()
