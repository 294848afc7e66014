"""Times a lookup beside a drafter, against the better of the two alone, one request at a time."""

from collections.abc import Iterator

from benchmarks import work
from benchmarks.page import Row
from benchmarks.ratios import Ratio
from benchmarks.rounds import Rounds
from benchmarks.run import Effort, Run, encode, load_of, one_by_one
from vllm_ascend_spec.tools.bench.records import Load

_TITLES = {"suffix": "`suffix`", "drafter": "The drafter"}


def _mixed() -> list[Load]:
    """Returns rounds of a question and an edit, as in the turns of a conversation."""
    return [
        load_of([encode(question), encode(edit)], max_tokens=80)
        for question, edit in zip(work.MIXED_CHATS, work.MIXED_EDITS, strict=True)
    ]


def _better(rounds: Rounds) -> str:
    return max(rounds.timings.keys() - {"both"}, key=rounds.speed)


def _over_the_better(rounds: Rounds) -> list[Ratio]:
    return [rounds.ratio("both", _better(rounds))]


def lookup_beside_a_drafter(run: Run) -> Iterator[Row]:
    cases = [  # `suffix` alone finds next to nothing to copy in a chat, so it is not timed there.
        ("Chat", one_by_one(work.MORE_CHATS, **work.CHAT_REPLY), ["drafter"], Effort(90, 8, 0.05)),
        (
            "Edit",
            one_by_one(work.MORE_EDITS, **work.EDIT_REPLY),
            list(_TITLES),
            Effort(90, 8, 0.05),
        ),
        ("Mixed", _mixed(), list(_TITLES), Effort(150, 6, 0.05)),
    ]
    for kind, loads, alone, effort in cases:
        if not run.wants(kind):
            continue
        engines = run.pool.get(*alone, "both")
        if kind != "Mixed":  # Adapting to other work is part of that row.
            run.lead_in(engines, loads.pop(0))
        rounds = run.compare(kind, engines, loads, effort, _over_the_better)
        better = _better(rounds)
        yield {
            "Work": kind,
            "Rounds": len(rounds),
            "The better alone": _TITLES[better],
            "Its tokens/s": f"{rounds.speed(better):.1f}",
            "Both, times that": rounds.ratio("both", better),
            "Acceptance length": f"{rounds.acceptance_length('both'):.1f}",
            **run.same_replies(
                f"With a lookup, {kind}",
                run.plain_replies(rounds.loads),
                *map(rounds.replies, engines),
            ),
        }
