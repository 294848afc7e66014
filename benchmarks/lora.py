"""Times a rank-16 adapter on every projection against an engine without LoRA."""

from collections.abc import Iterator

from benchmarks import work
from benchmarks.page import Row
from benchmarks.run import Effort, Run, encode, load_of, over_first_also_decoding


def adapter(run: Run) -> Iterator[Row]:
    prompts = [encode(question) for question in work.STORIES]
    for requests, seconds in ((1, 60), (4, 80)):
        if not run.wants(f"{requests} at once"):
            continue
        run.pool.close("plain", "adapter")  # An engine is never given a prompt twice.
        batches = [prompts[first : first + requests] for first in range(0, len(prompts), requests)]
        # The adapter changes the replies, so their length is fixed.
        loads = [load_of(each, requests, max_tokens=32, ignore_eos=True) for each in batches]
        engines = run.pool.get("plain", "adapter")
        rounds = run.compare(
            "LoRA", engines, loads, Effort(seconds, fewest_rounds=12), over_first_also_decoding
        )
        yield {
            "Requests": requests,
            "Rounds": len(rounds),
            "Without LoRA, tokens/s": f"{rounds.speed('plain'):.1f}",
            "With the adapter, times that": rounds.ratio("adapter", "plain"),
            "Decoding only": rounds.decoding_ratio("adapter", "plain"),
        }
