"""Times each method on the work that suits it, against plain decoding, one request at a time."""

from collections.abc import Iterator

from benchmarks import work
from benchmarks.page import Row
from benchmarks.run import Effort, Run, one_by_one, over_first_also_decoding

_LOOKUPS = {"ngram": "`ngram`", "suffix": "`suffix`"}
_CASES = [  # the work, its prompts, its sampling, each engine's title, the effort
    ("Edit", work.EDITS, work.EDIT_REPLY, _LOOKUPS, Effort(150)),
    (
        "Chat",
        work.CHATS,
        work.CHAT_REPLY,
        {"drafter": "135M drafter", "drafter in W8A8": "135M drafter in W8A8"},
        Effort(200, fewest_rounds=6),
    ),
]


def one_request(run: Run) -> Iterator[Row]:
    for kind, questions, sampling, titles, effort in _CASES:
        if not run.wants(kind):
            continue
        engines = run.pool.get("plain", *titles)
        first, *loads = one_by_one(questions, **sampling)
        run.lead_in({name: engines[name] for name in titles}, first)
        rounds = run.compare(kind, engines, loads, effort, over_first_also_decoding)
        for name, title in titles.items():
            yield {"Work": kind, "Method": title} | run.gain(f"{kind}, {name}", rounds, name)
