"""Times Granite 3.1 1B-A400M, a mixture of experts, against transformers: bfloat16, batch 1."""

from typing import Any

from transformers import AutoTokenizer

from benchmarks import engines, work
from benchmarks.peer_engines import transformers
from tools.fetch_models import fetch

SUFFIX = {"method": "suffix", "num_speculative_tokens": 15}
# Kind of work -> (prompts, prompts in each round, rounds, max_tokens).
WORK = {"chat": (work.CHAT, 1, 3, 48), "edit": (work.EDIT, 2, 4, 160)}
WORK |= {"no repeats": (work.FRESH, 2, 12, 32)}


def main() -> None:
    granite = fetch("granite")
    tokenizer = AutoTokenizer.from_pretrained(granite)

    def encode(prompt: str) -> list[int]:
        chat = [{"role": "user", "content": work.question_of(prompt)}]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]

    print("| Work | Engine | Tokens/s | Baseline | Its tokens/s | Times | Same replies |")
    print("|---" * 7 + "|")
    specs = {"plain": None, "suffix": SUFFIX}
    with engines.start(granite, specs) as ours, transformers(granite) as peer:
        started: dict[str, Any] = ours | {"transformers": peer}
        engines.run(started, [encode(work.FRESH[-1])], max_tokens=12)  # warm-up
        for kind, (prompts, per_round, rounds, max_tokens) in WORK.items():
            names = ("plain", "transformers") if kind == "chat" else ("suffix", "plain")
            pair = {name: started[name] for name in names}
            encoded = list(map(encode, prompts)) * rounds
            batches = [encoded[i * per_round : (i + 1) * per_round] for i in range(rounds)]
            runs = [engines.run(pair, batch, max_tokens=max_tokens) for batch in batches]
            own, base = ([run[name] for run in runs] for name in names)
            same = sum(a.replies == b.replies for a, b in zip(own, base, strict=True))
            print(
                f"| {kind} | {names[0]} | {engines.speed(own):.1f} | {names[1]} "
                f"| {engines.speed(base):.1f} | {engines.ratio(own, base)} | {same} of {rounds} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
