"""Times us against llama.cpp and transformers: SmolLM2-1.7B in 16 bits, one request at a time."""

import argparse
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks import engines, work
from benchmarks.decoding import WORK, methods
from benchmarks.peer_engines import llama_cpp, transformers
from tests.support.checkpoints import smol
from tests.support.references import tokenizer
from vllm_ascend_spec.tools.bench.records import Timing

CASES = {"plain": "chat", "drafter": "chat", "lookup": "edit"}  # case -> kind of work
ROUNDS = 3  # each round times one prompt
OURS = "vllm-ascend-spec"
Results = dict[str, dict[str, list[Timing]]]  # by case and engine

# These are the fastest of the draft lengths and thresholds that were tried for llama.cpp.
LLAMA_CPP_FLAGS = {
    "plain": "",
    "drafter": "--spec-type draft-simple --spec-draft-n-max 3",
    "lookup": "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 31",
}


@contextmanager
def start_engines(case: str, llama_cpp_files: list[str] | None) -> Iterator[dict[str, Any]]:
    target = smol("1.7B")
    has_drafter = case == "drafter"
    spec = {"drafter": methods("chat")["draft_model"], "lookup": methods("edit")["ngram"]}.get(case)
    options = {"prompt_lookup_num_tokens": 10} if case == "lookup" else {}
    with ExitStack() as stack:
        started: dict[str, Any] = stack.enter_context(engines.start(target, {OURS: spec}))
        if llama_cpp_files:
            program, large, small = llama_cpp_files
            flags = LLAMA_CPP_FLAGS[case].split() + (["-md", small] if has_drafter else [])
            started["llama.cpp"] = stack.enter_context(llama_cpp(program, large, *flags))
        started["transformers"] = stack.enter_context(
            transformers(target, smol("135M") if has_drafter else None, **options)
        )
        yield started


def measure(case: str, llama_cpp_files: list[str] | None) -> dict[str, list[Timing]]:
    prompts, max_tokens = WORK[CASES[case]]
    encode = tokenizer().encode
    with start_engines(case, llama_cpp_files) as started:
        engines.run(started, [encode(work.FRESH[0])], max_tokens=12)  # warm-up
        runs = [
            engines.run(started, [encode(prompts[n % len(prompts)])], max_tokens=max_tokens)
            for n in range(ROUNDS)
        ]
    return {name: [run[name] for run in runs] for name in started}


def draw(results: Results, path: Path) -> None:
    figure = Figure(figsize=(9, 1.8), layout="constrained")
    panels = figure.subplots(1, len(results), sharex=True, sharey=True)
    for axes, (case, timings) in zip(panels, results.items(), strict=True):
        speeds = list(map(engines.speed, timings.values()))
        colours = ["C0" if name == OURS else "silver" for name in timings]
        axes.bar_label(axes.barh(list(timings), speeds, color=colours), fmt=" %.1f")
        axes.set(title=f"{CASES[case]}, {case}", xlabel="tokens a second")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", nargs=3, metavar=("SERVER", "TARGET.gguf", "DRAFTER.gguf"))
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    results: Results = {}
    print("| Work | Method | Engine | Tokens/s | Ours, times its speed | Same tokens as ours |")
    print("|---" * 6 + "|")
    for case, kind in CASES.items():
        results[case] = measure(case, options.llama_cpp)
        ours = results[case][OURS]
        for name, timings in results[case].items():
            same = sum(a.replies == b.replies for a, b in zip(timings, ours, strict=True))
            ratio = "" if name == OURS else engines.ratio(ours, timings)
            print(
                f"| {kind} | {case} | {name} | {engines.speed(timings):.1f} | {ratio} "
                f"| {same} of {len(ours)} |",
                flush=True,
            )
    if options.plot:
        draw(results, options.plot)


if __name__ == "__main__":
    main()
