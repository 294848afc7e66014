"""What data-parallel ranks settle on."""

from hypothesis import given
from hypothesis import strategies as st

from vllm_ascend_spec.speculation.scheduler.agreement import LengthVote, agree

IDLE = LengthVote()


@st.composite
def votes(draw):
    cap, sizes = draw(st.integers(0, 7)), st.integers(0, 7)
    busy = LengthVote(1 + draw(sizes), draw(sizes), draw(sizes), min(cap, draw(sizes)), cap)
    return draw(st.sampled_from([IDLE, busy]))


@given(st.lists(votes(), min_size=2, max_size=4), st.integers(0, 1))
def test_one_graph_holds_every_rank_and_a_rank_with_the_highest_cap_leads(cast, last):
    agreed = agree(cast, last)
    assert (agreed.max_requests, agreed.max_verified) == (
        max(b.requests for b in cast),
        max(b.verified for b in cast),
    )
    assert bool(agreed.max_prefilled) == any(vote.prefilled for vote in cast)
    assert cast[agreed.leader].request_max_k == max(vote.request_max_k for vote in cast)
    assert agreed.k == cast[agreed.leader].k


def test_the_leader_stays_among_equals_so_its_tuner_can_shorten_every_ranks_drafts():
    eager, tired = LengthVote(4, 5, k=5, request_max_k=5), LengthVote(1, 5, k=0, request_max_k=5)
    assert agree([eager, tired], 1)[:2] == (1, 0)
    assert agree([eager, tired], 0)[:2] == (0, 5)


def test_a_rank_that_is_idle_or_has_opted_out_gives_up_the_lead():
    for leader in (IDLE, LengthVote(8, k=0, request_max_k=0)):
        assert agree([leader, LengthVote(1, k=3, request_max_k=3)], 0)[:2] == (1, 3)
