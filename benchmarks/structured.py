"""Times drafts from a request's grammar against plain decoding under the same grammar."""

from collections.abc import Iterator

from benchmarks.more_structured_work import HELD_OUT_CALLS, HELD_OUT_SCHEMAS
from benchmarks.page import Row
from benchmarks.ratios import Ratio
from benchmarks.rounds import Rounds
from benchmarks.run import Effort, Run, load_of
from tests.support.references import tokenizer


def _decoding(rounds: Rounds) -> list[Ratio]:
    return [rounds.decoding_ratio("suffix", "plain")]


def grammars(run: Run) -> Iterator[Row]:
    cases = {"JSON to a schema": HELD_OUT_SCHEMAS, "Forced tool calls": HELD_OUT_CALLS}
    for kind, requests in cases.items():
        if not run.wants(kind):
            continue
        loads = [
            load_of([tokenizer().encode(request.prompt)], max_tokens=128, **request.params())
            for request in requests
        ]
        engines = run.pool.get("plain", "suffix")
        # Both engines take part, since an engine's first grammar also sets up the compiler.
        run.lead_in(engines, loads.pop())
        rounds = run.compare(kind, engines, loads, Effort(200, fewest_rounds=8), _decoding)
        yield {"Work": kind} | run.gain(kind, rounds, "suffix")
