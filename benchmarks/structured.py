"""Times drafts from a request's grammar against plain decoding under the same grammar."""

from collections.abc import Iterator

from benchmarks.page import Row
from benchmarks.ratios import Ratio
from benchmarks.rounds import Rounds
from benchmarks.run import Effort, Run, load_of
from benchmarks.structured_work import SCHEMAS, TOOL_CALLS
from tests.support.references import tokenizer


def _decoding(rounds: Rounds) -> list[Ratio]:
    return [rounds.decoding_ratio("suffix", "plain")]


def grammars(run: Run) -> Iterator[Row]:
    for kind, requests in {"JSON to a schema": SCHEMAS, "Forced tool calls": TOOL_CALLS}.items():
        if not run.wants(kind):
            continue
        # The requests that had no part in choosing the rules for drafting come first.
        loads = [
            load_of([tokenizer().encode(request.prompt)], max_tokens=128, **request.params())
            for request in requests[1::2] + requests[::2]
        ]
        engines = run.pool.get("plain", "suffix")
        # Both engines take part, since an engine's first grammar also sets up the compiler.
        run.lead_in(engines, loads.pop())
        rounds = run.compare(kind, engines, loads, Effort(110), _decoding)
        yield {"Work": kind} | run.gain(kind, rounds, "suffix")
