"""Times `suffix` and W4A8 on Granite 3.1 1B-A400M, a mixture of experts, one request at a time."""

from collections.abc import Iterator
from typing import Any

from transformers import AutoTokenizer

from benchmarks import work
from benchmarks.page import Row
from benchmarks.run import Effort, Run, load_of, over_first_also_decoding
from tools.fetch_models import fetch
from vllm_ascend_spec.tools.bench.records import Load

_CASES = [("Edit", work.EDITS, work.EDIT_REPLY, 90), ("Story", work.SPARE, {"max_tokens": 32}, 45)]


def _loads(questions: list[str], **sampling: Any) -> list[Load]:
    chats = [[{"role": "user", "content": question}] for question in questions]
    tokenizer = AutoTokenizer.from_pretrained(fetch("granite"))
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    return [load_of([prompt], **sampling) for prompt in prompts]


def mixture_of_experts(run: Run) -> Iterator[Row]:
    for kind, questions, sampling, seconds in _CASES:
        if not run.wants(kind):
            continue
        loads = _loads(questions, **sampling)
        engines = run.pool.get("Granite plain", "Granite suffix")
        rounds = run.compare(kind, engines, loads, Effort(seconds, 8), over_first_also_decoding)
        yield {"Work": kind} | run.gain(f"Granite, {kind}", rounds, *reversed(engines))


def w4a8(run: Run) -> Iterator[Row]:
    # Quantization changes the replies, so their length is fixed.
    loads = _loads(work.SPARE, max_tokens=64, ignore_eos=True)
    engines = run.pool.get("Granite W8A8", "Granite W4A8")
    rounds = run.compare("W4A8", engines, loads, Effort(30, 16), over_first_also_decoding)
    yield {
        "Rounds": len(rounds),
        "W8A8, tokens/s": f"{rounds.speed('Granite W8A8'):.1f}",
        "W4A8, times W8A8": rounds.ratio(*reversed(engines)),
        "Decoding only": rounds.decoding_ratio(*reversed(engines)),
    }
