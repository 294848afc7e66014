"""Times our methods against plain decoding: SmolLM2-1.7B in bfloat16, one request at a time."""

from typing import Any

from benchmarks import engines, work
from tests.support.checkpoints import smol
from tests.support.references import tokenizer
from vllm_ascend_spec.tools.bench.records import Timing

ROUNDS = 3
WORK = {"edit": (work.EDIT, 160), "chat": (work.CHAT, 64)}  # kind -> (prompts, max_tokens)
_NGRAM_SIZES = {"prompt_lookup_min": 2, "prompt_lookup_max": 5}


def methods(kind: str) -> dict[str, dict[str, Any]]:
    """Returns the speculative configs that suit this kind of work, by name."""
    if kind == "chat":
        return {"draft_model": {"model": smol("135M"), "num_speculative_tokens": 5}}
    return {
        "ngram": {"method": "ngram", "num_speculative_tokens": 15} | _NGRAM_SIZES,
        "suffix": {"method": "suffix", "num_speculative_tokens": 15},
    }


def measure(kind: str) -> dict[str, list[Timing]]:
    prompts, max_tokens = WORK[kind]
    encode = tokenizer().encode
    with engines.start(smol("1.7B"), {"plain": None, **methods(kind)}) as started:
        engines.run(started, [encode(work.FRESH[0])], max_tokens=12)  # warm-up
        encoded = list(map(encode, prompts))
        runs = [engines.run(started, encoded, max_tokens=max_tokens) for _ in range(ROUNDS)]
    return {name: [run[name] for run in runs] for name in started}


def decoded(timings: list[Timing]) -> int:
    return sum(timing.decode_tokens for timing in timings)


def decode_speed(timings: list[Timing]) -> float:
    """Returns tokens a second, leaving out prefill and each request's first token."""
    return decoded(timings) / sum(timing.decode_seconds for timing in timings)


def main() -> None:
    print("| Work | Method | Tokens/s | Times plain | Decoding only | Tokens a step | Same |")
    print("|---" * 7 + "|")
    for kind in WORK:
        results = measure(kind)
        plain = results["plain"]
        for name, timings in results.items():
            same = sum(a.replies == b.replies for a, b in zip(timings, plain, strict=True))
            print(
                f"| {kind} | {name} | {engines.speed(timings):.1f} "
                f"| {engines.ratio(timings, plain)} "
                f"| {decode_speed(timings) / decode_speed(plain):.2f} "
                f"| {decoded(timings) / sum(t.decode_steps for t in timings):.1f} "
                f"| {same} of {len(plain)} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
