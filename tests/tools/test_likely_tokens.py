"""The draft vocabulary of `bench` covers unseen replies, and is not fitted to the timed ones."""

import numpy as np

from vllm_ascend_spec.tools.bench.likely_tokens import choose

VOCAB, END = 150_000, 149_999


def replies(count, first=0, kinds=VOCAB - 1, seed=0):
    """Returns replies that follow Zipf's law, in a language whose token ids start at `first`."""
    chances = np.arange(1, kinds + 1) ** -1.2
    draws = np.random.default_rng(seed).choice(kinds, (count, 128), p=chances / chances.sum())
    return (first + draws).tolist()


def coverage(listed, texts):
    return np.isin(texts, listed).mean()


def test_a_token_of_one_timed_reply_alone_is_not_listed():
    listed = choose([[90_000]], [[91_000, 91_000, 92_000], [92_000]], [END], VOCAB)
    assert {90_000, 92_000, END} <= set(listed)
    common = [5] * 200
    listed = choose([[90_000]], [[120_000, 120_000, *common], common], [END], VOCAB)
    assert 90_000 in listed and 120_000 not in listed


def test_it_covers_new_replies_wherever_their_language_has_its_tokens():
    for language in ({}, {"first": 100_000, "kinds": 25_000}):
        listed = choose(replies(64, **language), [], [END], VOCAB)
        assert coverage(listed, replies(64, seed=1, **language)) > 0.97
        assert len(listed) < VOCAB / 3


def test_its_size_follows_the_replies_between_an_eighth_and_a_half():
    narrow, wide = replies(16, kinds=300), np.random.default_rng(0).choice(VOCAB, (16, 99)).tolist()
    assert [VOCAB / len(choose(each, [], [], VOCAB)) for each in (narrow, wide)] == [8, 2]
