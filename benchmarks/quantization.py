"""Times W8A8 against bfloat16, in plain decoding."""

from collections.abc import Iterator

from benchmarks import work
from benchmarks.page import Row
from benchmarks.run import Effort, Run, one_by_one, over_first_also_decoding


def w8a8(run: Run) -> Iterator[Row]:
    # Quantization changes the replies, so their length is fixed.
    loads = one_by_one(work.SPARE, max_tokens=24, ignore_eos=True)
    engines = run.pool.get("plain", "W8A8 plain")
    rounds = run.compare("W8A8", engines, loads, Effort(35), over_first_also_decoding)
    yield {
        "Rounds": len(rounds),
        "bfloat16, tokens/s": f"{rounds.speed('plain'):.1f}",
        "W8A8, times bfloat16": rounds.ratio("W8A8 plain", "plain"),
        "Decoding only": rounds.decoding_ratio("W8A8 plain", "plain"),
    }
