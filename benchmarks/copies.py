"""Times a lookup beside a drafter, and predicted outputs: SmolLM2-1.7B, one request at a time."""

import argparse
from typing import Any

from benchmarks import engines, work
from benchmarks.decoding import WORK, decode_speed, decoded, methods
from tests.support.checkpoints import smol
from tests.support.prompts import chat
from tests.support.references import tokenizer
from vllm_ascend_spec.tools.bench.records import Timing

ROUNDS = 3
SUFFIX = methods("edit")["suffix"]
DRAFTER = methods("chat")["draft_model"]
EDIT_AND_QUESTION = chat(
    work.question_of(work.EDIT[0]).replace("text.", "text, and then say why a harbour needs rules.")
)
# Like the turns of a conversation, this mixes questions, edits, and a prompt that is both.
MIXED = [work.CHAT[0], work.EDIT[1], work.CHAT[1], EDIT_AND_QUESTION]
WRONG_WORDS = ("indeed", "harbour", "zeppelins", "the")
Runs = dict[str, list[Timing]]  # each engine's timings, one a round


def print_row(kind: str, runs: Runs, name: str, baseline: str) -> None:
    own, base = runs[name], runs[baseline]
    same = sum(a.replies == b.replies for a, b in zip(own, base, strict=True))
    print(
        f"| {kind} | {engines.speed(own):.1f} | {baseline} | {engines.speed(base):.1f} "
        f"| {engines.ratio(own, base)} | {decode_speed(own) / decode_speed(base):.2f} "
        f"| {decoded(own) / sum(t.decode_steps for t in own):.1f} | {same} of {len(own)} |",
        flush=True,
    )


def by_name(rounds: list[dict[str, Timing]]) -> Runs:
    return {name: [each[name] for each in rounds] for name in rounds[0]}


def lookup_beside_a_drafter() -> None:
    specs = {"suffix": SUFFIX, "drafter": DRAFTER, "both": DRAFTER | {"with_lookup": True}}
    encode = tokenizer().encode
    with engines.start(smol("1.7B"), specs) as started:
        engines.run(started, [encode(work.FRESH[0])], max_tokens=24)  # warm-up
        for kind, (prompts, max_tokens) in (WORK | {"mixed": (MIXED, 96)}).items():
            encoded = list(map(encode, prompts))
            runs = by_name(
                [engines.run(started, encoded, max_tokens=max_tokens) for _ in range(ROUNDS)]
            )
            better = max("suffix", "drafter", key=lambda name: engines.speed(runs[name]))
            print_row(f"With a lookup, {kind}", runs, "both", better)


def with_wrong_words(text: str) -> str:
    """Returns the text with every twentieth word replaced."""
    words = text.split(" ")
    for count, place in enumerate(range(10, len(words), 20)):
        words[place] = WRONG_WORDS[count % len(WRONG_WORDS)]
    return " ".join(words)


def predictions() -> None:
    prompts = [tokenizer().encode(prompt) for prompt in work.CHAT]
    sampling: dict[str, Any] = {"max_tokens": 128}
    with engines.start(smol("1.7B"), {"plain": None, "predicted": SUFFIX}) as started:
        # The predictions are made from these replies. The run also warms the engine up.
        first = engines.run({"": started["predicted"]}, prompts, **sampling)[""]
        engines.run(started, prompts[:1], max_tokens=4)
        texts = [tokenizer().decode(reply, skip_special_tokens=True) for reply in first.replies]
        kinds = {"one word in twenty wrong": list(map(with_wrong_words, texts))}
        kinds["another reply"] = texts[1:] + texts[:1]
        for kind, predicted in kinds.items():
            rounds = [
                engines.run(started, [prompt], **sampling, extra_args={"prediction": text})
                for prompt, text in zip(prompts, predicted, strict=True)
            ]
            print_row(f"Predicted, {kind}", by_name(rounds), "predicted", "plain")


def main() -> None:
    parts = {"lookup": lookup_beside_a_drafter, "predictions": predictions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    only = parser.parse_args().only
    columns = "Work | Tokens/s | Baseline | Its tokens/s | Times | Decoding only | Tokens a step"
    print(f"| {columns} | Same |\n" + "|---" * 8 + "|")
    for name in [only] if only else parts:
        parts[name]()


if __name__ == "__main__":
    main()
