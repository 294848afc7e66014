"""How data-parallel ranks that share experts agree on one step.

Every rank pays for the longest draft of any rank. So no tuner would gain by shortening its own
drafts, and none would. Instead one rank's tuner leads, and the others follow.
"""

from collections.abc import Sequence
from typing import NamedTuple

from vllm_ascend_spec.speculation.protocol import Agreement


class LengthVote(NamedTuple):
    """One rank's step, as its host knows it. An idle rank votes all zeros."""

    requests: int = 0
    verified: int = 0  # The longest draft that this step verifies.
    prefilled: int = 0  # Prompt tokens.
    k: int = 0  # The draft length that its tuner wants for the next step.
    request_max_k: int = 0  # The longest draft that any of its requests would take.


def agree(votes: Sequence[LengthVote], last_leader: int) -> Agreement:
    """Returns the leader's length and the largest sizes of any rank. The leader stays until another
    rank's requests would take longer drafts than its own."""
    ranks = range(len(votes))
    leader = max(ranks, key=lambda rank: (votes[rank].request_max_k, rank == last_leader))
    most = LengthVote(*map(max, zip(*votes, strict=True)))
    return Agreement(leader, votes[leader].k, most.requests, most.verified, most.prefilled)
