"""What data-parallel ranks settle on."""

from hypothesis import given
from hypothesis import strategies as st

from vllm_ascend_spec.speculation.protocol import LengthVote
from vllm_ascend_spec.speculation.scheduler.agreement import agree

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


def test_a_seed_raises_the_leaders_length_and_any_ranks_steered_ceiling_lowers_it():
    leader, other = LengthVote(1, 2, k=1, request_max_k=3), LengthVote(1, 2, request_max_k=2)
    assert agree([leader, other._replace(min_k=2)], 0).k == 2
    assert agree([leader, other._replace(max_k=0)], 0).k == 0
    assert agree([leader._replace(min_k=3), other._replace(max_k=2)], 0).k == 2


def test_the_length_falls_but_does_not_rise_while_a_request_sits_out():
    waiting = LengthVote(verified=2, sits_out=True)
    lengths = [agree([LengthVote(1, 2, k=k, request_max_k=3), waiting], 0).k for k in range(4)]
    assert lengths == [0, 1, 2, 2]


def test_the_length_stays_while_every_rank_is_idle():
    assert agree([LengthVote(verified=2)] * 2, 0).k == 2
