"""How data-parallel ranks that share experts settle on one step.

Every rank pays for the longest drafts of any. So no tuner would gain by shortening its own, and
none would: one rank's tuner leads, and the others follow.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vllm.v1.outputs import ModelRunnerOutput

from vllm_ascend_spec.ascend.graphs.shapes import Padded


class LengthVote(NamedTuple):
    """One rank's step, as its host knows it. An idle rank's is all zeros."""

    requests: int = 0
    verified: int = 0  # the most drafts of a request
    prefilled: int = 0  # tokens
    wanted: int = 0  # drafts for the next step
    cap: int = 0  # the most that some request would take


class Agreement(NamedTuple):
    leader: int = 0
    length: int = 0  # of the next drafts
    largest: Padded = Padded(0, 0)  # what every rank's graph must hold
    prefilled: int = 0  # the most tokens of a rank. With any, all run eagerly


def agree(ballots: Sequence[LengthVote], last_leader: int) -> Agreement:
    """The leader stays until another rank's requests would take longer drafts than its own."""
    leader = max(range(len(ballots)), key=lambda rank: (ballots[rank].cap, rank == last_leader))
    most = LengthVote(*map(max, zip(*ballots, strict=True)))
    largest = Padded(most.requests, most.verified)
    return Agreement(leader, ballots[leader].wanted, largest, most.prefilled)


@dataclass(slots=True)
class AgreedOutput(ModelRunnerOutput):
    agreement: Agreement | None = None
