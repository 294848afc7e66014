"""Measures what speculation costs when it has nothing to gain."""

from collections.abc import Iterator
from itertools import chain, islice

from benchmarks import work
from benchmarks.page import Row
from benchmarks.rounds import Rounds
from benchmarks.run import Effort, Run, encode, load_of, over_first

_METHODS = {"suffix": "`suffix`", "ngram": "`ngram`", "useless drafter": "Useless drafter"}
_MARGIN = 0.05  # A loss here would be of a few percent, which a wider interval could not show.
_SHORT = {"max_tokens": 16}
_LONG = {"max_tokens": 128, "ignore_eos": True}
# Beyond so many tokens in a batch's replies, the KV caches of four engines do not fit in memory.
_MOST_TOKENS_FOR_ALL = 1024


def _replies(runs: list[Rounds]) -> list[list[list[int]]]:
    """Returns the replies of plain decoding and then of each method, over all the runs' prompts.
    A method that sat out a run cannot differ in it, and is given plain decoding's."""
    return [
        [
            reply
            for each in runs
            for reply in each.replies(name if name in each.timings else "plain")
        ]
        for name in ("plain", *_METHODS)
    ]


def nothing_to_gain(run: Run) -> Iterator[Row]:
    translations, answers, stories = map(iter, (work.TRANSLATIONS, work.ANSWERS, work.STORIES))
    both = chain.from_iterable(zip(translations, answers, strict=False))
    cases = [  # the work, its prompts, its sampling, the requests, the most rounds, the effort
        ("Translations", translations, _SHORT, 1, 20, Effort(70, 12, _MARGIN)),
        ("Answers", answers, _SHORT, 1, 20, Effort(70, 12, _MARGIN)),
        ("Stories", stories, _LONG, 1, 6, Effort(145, 2, _MARGIN, sliced=True)),
        ("Translations and answers", both, _SHORT, 8, 10, Effort(90, 6, _MARGIN, sliced=True)),
        ("Stories", stories, _LONG, 8, 4, Effort(170, 2, _MARGIN, sliced=True)),
        ("Translations and answers", both, _SHORT, 32, 7, Effort(170, 4, _MARGIN, sliced=True)),
        ("Stories", stories, _LONG, 32, 4, Effort(160, 1, _MARGIN, sliced=True)),
    ]
    for kind, questions, sampling, requests, most_rounds, effort in cases:
        batches = [list(map(encode, islice(questions, requests))) for _ in range(most_rounds)]
        if not run.wants(row := f"{kind}, {requests}x{sampling['max_tokens']}"):
            continue
        loads = [load_of(batch, requests, **sampling) for batch in batches]
        groups = [list(_METHODS)]
        if requests * sampling["max_tokens"] > _MOST_TOKENS_FOR_ALL:
            groups = [["suffix", "ngram"], ["useless drafter"]]
        ratios: Row = {}
        runs = []
        for index, names in enumerate(groups):
            run.pool.get("plain", *_METHODS)  # This frees the KV cache of those that sit out.
            engines = run.pool.get("plain", *names)
            runs.append(run.compare(row, engines, loads[index :: len(groups)], effort, over_first))
            ratios |= {_METHODS[name]: runs[-1].ratio(name, "plain") for name in names}
        yield {
            "Work": kind,
            "Requests": requests,
            "Reply, tokens": sampling["max_tokens"],
            "Rounds": len(runs[0]),
            "Plain, tokens/s": f"{runs[0].speed('plain'):.1f}",
            **ratios,
            **run.same_replies(row, *_replies(runs)),
        }
