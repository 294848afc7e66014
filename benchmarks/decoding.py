"""One request at a time on SmolLM2-1.7B in 16 bits: our methods and their peers, in one run."""

import argparse
from contextlib import AbstractContextManager
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks import contenders, work
from benchmarks.contenders import Generate, Timing
from tests.support.checkpoints import smol
from tests.support.references import tokenizer

WORK = {"edit": (work.EDIT, 160), "chat": (work.CHAT, 64)}
BRIEF_WORK = {kind: (prompts[:1], 48) for kind, (prompts, _) in WORK.items()}  # peers are slow
BOTH = tuple(WORK)
Entry = tuple[AbstractContextManager[Generate], tuple[str, ...]]


def entries(options: argparse.Namespace) -> dict[str, Entry]:
    target, small = smol("1.7B"), smol("135M")
    ours, theirs = contenders.ours, contenders.transformers
    ngram = {"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 5}
    found: dict[str, Entry] = {
        "plain": (ours(target), BOTH),
        "ngram": (ours(target, ngram | {"num_speculative_tokens": 15}), ("edit",)),
        "suffix": (ours(target, {"method": "suffix", "num_speculative_tokens": 15}), ("edit",)),
        "draft_model": (ours(target, {"model": small, "num_speculative_tokens": 5}), ("chat",)),
    }
    if not options.peers:
        return found
    if options.llama_cpp:
        program, large, drafter = options.llama_cpp
        lookup = ("--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", "3")
        lookup += ("--spec-ngram-simple-size-m", "15")
        drafting = ("--spec-type", "draft-simple", "-md", drafter, "--spec-draft-n-max", "5")
        found["llama.cpp"] = (contenders.llama_cpp(program, large), ("chat",))
        found["llama.cpp, n-gram"] = (contenders.llama_cpp(program, large, *lookup), ("edit",))
        found["llama.cpp, drafter"] = (contenders.llama_cpp(program, large, *drafting), ("chat",))
    found["transformers"] = (theirs(target), ("chat",))
    found["transformers, lookup"] = (theirs(target, prompt_lookup_num_tokens=10), ("edit",))
    found["transformers, assisted"] = (theirs(target, small), ("chat",))
    return found


def speed(timings: list[Timing]) -> float:
    return sum(t.tokens for t in timings) / sum(t.seconds for t in timings)


def decode_speed(timings: list[Timing]) -> float:
    return sum(t.tokens - 1 for t in timings) / sum(t.decode_seconds for t in timings)


def draw(results: dict[str, dict[str, list[Timing]]], path: Path) -> None:
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    for axes, (kind, timings) in zip(figure.subplots(1, 2), results.items(), strict=True):
        speeds = {name: speed(each) for name, each in timings.items()}
        colours = ["silver" if timings[n][0].tokens_a_step is None else "C0" for n in speeds]
        axes.bar_label(axes.barh(list(speeds), list(speeds.values()), color=colours), fmt=" %.1f")
        axes.set(title=kind, xlabel="tokens a second (blue: ours)")
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", nargs=3, metavar=("SERVER", "TARGET.gguf", "DRAFTER.gguf"))
    parser.add_argument("--peers", action="store_true", help="add them, on briefer work")
    parser.add_argument("--plot", type=Path)
    options, encode = parser.parse_args(), tokenizer().encode
    results: dict[str, dict[str, list[Timing]]] = {kind: {} for kind in WORK}
    print("| Work | Contender | Tokens/s | Times plain | Decoding only | Tokens a step | Same |")
    print("|---" * 7 + "|")
    for name, (contender, kinds) in entries(options).items():
        with contender as generate:
            generate([encode(work.FRESH[0])], 12)  # warm-up
            for kind in kinds:
                prompts, most = (BRIEF_WORK if options.peers else WORK)[kind]
                timings = results[kind][name] = [generate([encode(p)], most) for p in prompts]
                plain, steps = results[kind]["plain"], "|"
                same = sum(a.replies == b.replies for a, b in zip(timings, plain, strict=True))
                if timings[0].tokens_a_step:
                    count = sum(t.tokens / t.tokens_a_step for t in timings)
                    steps = f"{decode_speed(timings) / decode_speed(plain):.2f} | "
                    steps += f"{sum(t.tokens for t in timings) / count:.1f}"
                print(
                    f"| {kind} | {name} | {speed(timings):.1f} "
                    f"| {speed(timings) / speed(plain):.2f} | {steps} | {same} of {len(plain)} |",
                    flush=True,
                )
    if options.plot:
        draw(results, options.plot)


if __name__ == "__main__":
    main()
