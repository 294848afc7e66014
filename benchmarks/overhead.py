"""What speculation costs when it cannot help. The engines take turns, so that drift cancels."""

from contextlib import ExitStack
from pathlib import Path

from benchmarks import contenders, work
from benchmarks.contenders import Timing
from benchmarks.decoding import speed
from tests.support import checkpoints
from tests.support.checkpoints import smol
from tests.support.references import tokenizer

TOKENS = 32
ROUNDS = {1: 6, 8: 2, 32: 1}  # by the number of requests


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
    with ExitStack() as stack:
        engines = {
            name: stack.enter_context(contenders.ours(smol("1.7B"), spec, ignore_eos=True))
            for name, spec in specs.items()
        }
        for generate in engines.values():
            generate(prompts[-1:], TOKENS)  # warm-up
        print("| Requests | Plain, tokens/s | Useless drafter | N-gram, no repeats |")
        print("|---" * 4 + "|")
        for count, rounds in ROUNDS.items():
            timings: dict[str, list[Timing]] = {name: [] for name in engines}
            for turn in range(rounds):
                batch = (prompts * rounds)[turn * count : (turn + 1) * count]
                for name in list(engines)[:: -1 if turn % 2 else 1]:
                    timings[name].append(engines[name](batch, TOKENS))
            plain, *others = map(speed, timings.values())
            ratios = " | ".join(f"{other / plain:.2f}" for other in others)
            print(f"| {count} | {plain:.1f} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
