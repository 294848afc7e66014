"""How data-parallel ranks that share experts agree on one step.

Every rank pays for the longest draft of any rank. So no tuner would gain by shortening its own
drafts, and none would. Instead one rank's tuner leads, and the others follow.
"""

from collections.abc import Sequence

from vllm.config import VllmConfig

from vllm_ascend_spec.speculation.protocol import Agreement, LengthVote


def ranks_share_experts(config: VllmConfig) -> bool:
    return config.parallel_config.data_parallel_size > 1 and config.model_config.is_moe


def agree(votes: Sequence[LengthVote], last_leader: int) -> Agreement:
    """Returns the leader's length, within every rank's bounds, and the largest sizes of any rank.

    The leader stays until another rank's requests would take longer drafts than its own. The length
    stays while all ranks are idle.
    """
    ranks = range(len(votes))
    leader = max(ranks, key=lambda rank: (votes[rank].request_max_k, rank == last_leader))
    most = LengthVote(*map(max, zip(*votes, strict=True)))
    k = max(votes[leader].k, most.min_k) if most.requests else most.verified
    k = min(k, *(vote.max_k for vote in votes))
    if most.sits_out:
        k = min(k, most.verified)
    return Agreement(leader, k, most.requests, most.verified, most.prefilled)
