"""Times `suffix` on Granite 3.1 1B-A400M, a mixture of experts, one request at a time."""

from collections.abc import Iterator

from transformers import AutoTokenizer

from benchmarks import work
from benchmarks.page import Row
from benchmarks.run import Effort, Run, load_of, over_first_also_decoding
from tools.fetch_models import fetch

_CASES = [("Edit", work.EDITS, work.EDIT_REPLY, 90), ("Story", work.SPARE, {"max_tokens": 32}, 45)]


def mixture_of_experts(run: Run) -> Iterator[Row]:
    tokenizer = AutoTokenizer.from_pretrained(fetch("granite"))

    def encode(question: str) -> list[int]:
        chat = [{"role": "user", "content": question}]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]

    for kind, questions, sampling, seconds in _CASES:
        if not run.wants(kind):
            continue
        loads = [load_of([encode(question)], **sampling) for question in questions]
        engines = run.pool.get("Granite plain", "Granite suffix")
        rounds = run.compare(kind, engines, loads, Effort(seconds, 8), over_first_also_decoding)
        yield {"Work": kind} | run.gain(f"Granite, {kind}", rounds, *reversed(engines))
