"""What speculation costs when it cannot help."""

from pathlib import Path

from benchmarks import engines, work
from tests.support import checkpoints
from tests.support.checkpoints import smol
from tests.support.references import tokenizer

REPLIES = {"max_tokens": 32, "ignore_eos": True}
ROUNDS = {1: 12, 8: 4, 32: 2}  # by the number of requests


def useless_drafter() -> str:
    """Costs what SmolLM2-135M costs, and drafts the least likely token."""

    def build(folder: Path) -> None:
        config, weights = checkpoints.read(smol("135M"))
        weights["model.norm.weight"] *= -1
        checkpoints.write(folder, config, weights)

    return checkpoints.cached_folder("useless", build)


def main() -> None:
    specs = {
        "plain": None,
        "useless drafter": {"model": useless_drafter(), "num_speculative_tokens": 5},
        "n-gram, no repeats": {"method": "ngram", "num_speculative_tokens": 5},
    }
    prompts = [tokenizer().encode(prompt) for prompt in work.FRESH]
    with engines.start(smol("1.7B"), specs) as started:
        engines.run(started, prompts[-1:], **REPLIES)  # warm-up
        print("| Requests | Rounds | Plain, tokens/s | Useless drafter | N-gram, no repeats |")
        print("|---" * 5 + "|")
        for count, rounds in ROUNDS.items():
            batches = [(prompts * rounds)[i * count : (i + 1) * count] for i in range(rounds)]
            runs = [engines.run(started, batch, count, **REPLIES) for batch in batches]
            plain, *others = ([run[name] for run in runs] for name in started)
            ratios = " | ".join(engines.ratio(other, plain) for other in others)
            print(f"| {count} | {rounds} | {engines.speed(plain):.1f} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
