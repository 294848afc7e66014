"""Times a drafter in int8 and with a draft vocabulary: chat on SmolLM2-1.7B, one request."""

import sys
from pathlib import Path
from typing import Any

from benchmarks import engines, work
from benchmarks.decoding import WORK, decode_speed, decoded, methods
from tests.support.checkpoints import cached_folder, smol
from tests.support.quantized import quantized
from tests.support.references import tokenizer
from vllm_ascend_spec.tools.bench import likely_tokens

PROMPTS, MAX_TOKENS = WORK["chat"]
LAPS = 2  # how often each prompt is used; a round times one prompt


def vocabulary() -> str:
    """Returns the path of a draft vocabulary, made as `bench` makes it from untimed prompts."""

    def build(folder: Path) -> None:
        others = list(map(tokenizer().encode, work.FRESH))
        with engines.start(smol("1.7B"), {"plain": None}) as started:
            (folder / "list.json").write_text(
                started["plain"].make_draft_vocabulary(others, [], MAX_TOKENS)
            )

    return f"{cached_folder('draft-vocabulary', build, likely_tokens.__file__)}/list.json"


def drafters() -> dict[str, dict[str, Any] | None]:
    small = methods("chat")["draft_model"]
    int8 = small | {"model": quantized(smol("135M"), "ascend-dynamic")}
    listed = int8 | {"draft_vocabulary": vocabulary()}
    return {"none": None, "bfloat16": small, "int8": int8, "int8, listed vocabulary": listed}


def main() -> None:
    encode = tokenizer().encode
    runs = []
    with engines.start(smol("1.7B"), drafters(), "--max-num-seqs=1") as started:
        engines.run(started, [encode(work.FRESH[0])], max_tokens=12)  # warm-up
        for prompt in PROMPTS * LAPS:
            runs.append(engines.run(started, [encode(prompt)], max_tokens=MAX_TOKENS))
            print({name: round(each.speed, 2) for name, each in runs[-1].items()}, file=sys.stderr)
    print("| Drafter | Tokens/s | Times plain | Decoding only | Tokens a step | Same |")
    print("|---" * 6 + "|")
    plain = [run["none"] for run in runs]
    for name in started:
        timings = [run[name] for run in runs]
        same = sum(a.replies == b.replies for a, b in zip(timings, plain, strict=True))
        print(
            f"| {name} | {engines.speed(timings):.1f} | {engines.ratio(timings, plain)} "
            f"| {decode_speed(timings) / decode_speed(plain):.2f} "
            f"| {decoded(timings) / sum(t.decode_steps for t in timings):.2f} "
            f"| {same} of {len(plain)} |"
        )


if __name__ == "__main__":
    main()
