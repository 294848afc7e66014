"""Measures what speculation costs when it has nothing to gain."""

from collections.abc import Iterator
from itertools import chain, islice

from benchmarks import work
from benchmarks.page import Row
from benchmarks.run import Effort, Run, encode, load_of, over_first

_METHODS = {"suffix": "`suffix`", "ngram": "`ngram`", "useless drafter": "Useless drafter"}
_MARGIN = 0.05  # A loss here would be of a few percent, which a wider interval could not show.
_SHORT = {"max_tokens": 16}
_LONG = {"max_tokens": 128, "ignore_eos": True}


def nothing_to_gain(run: Run) -> Iterator[Row]:
    translations, answers, stories = map(iter, (work.TRANSLATIONS, work.ANSWERS, work.STORIES))
    both = chain.from_iterable(zip(translations, answers, strict=False))
    cases = [  # the work, its prompts, its sampling, the requests, the most rounds, the effort
        ("Translations", translations, _SHORT, 1, 12, Effort(70, 5, _MARGIN)),
        ("Answers", answers, _SHORT, 1, 12, Effort(70, 5, _MARGIN)),
        ("Stories", stories, _LONG, 1, 6, Effort(170, 2, _MARGIN, sliced=True)),
        ("Translations and answers", both, _SHORT, 8, 6, Effort(130, 3, _MARGIN, sliced=True)),
        ("Stories", stories, _LONG, 8, 3, Effort(170, 1, _MARGIN, sliced=True)),
        ("Translations and answers", both, _SHORT, 32, 3, Effort(250, 2, _MARGIN, sliced=True)),
        ("Stories", stories, _LONG, 32, 2, Effort(520, 1, _MARGIN, sliced=True)),
    ]
    for kind, questions, sampling, requests, most_rounds, effort in cases:
        batches = [list(map(encode, islice(questions, requests))) for _ in range(most_rounds)]
        if not run.wants(row := f"{kind}, {requests}x{sampling['max_tokens']}"):
            continue
        loads = [load_of(batch, requests, **sampling) for batch in batches]
        rounds = run.compare(row, run.pool.get("plain", *_METHODS), loads, effort, over_first)
        yield {
            "Work": kind,
            "Requests": requests,
            "Reply, tokens": sampling["max_tokens"],
            "Rounds": len(rounds),
            "Plain, tokens/s": f"{rounds.speed('plain'):.1f}",
            **{heading: rounds.ratio(name, "plain") for name, heading in _METHODS.items()},
            **run.same_replies(row, *map(rounds.replies, rounds.timings)),
        }
