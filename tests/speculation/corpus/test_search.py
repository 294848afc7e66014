"""The index of a corpus gives what a plain loop over its documents gives, at one cost."""

import random

import numpy as np
import pytest
import torch

from tests.support import corpora
from vllm_ascend_spec.ascend.runtime.emulator import audit, plain_operators
from vllm_ascend_spec.speculation.corpus import index
from vllm_ascend_spec.speculation.corpus.index import END, MAX_MATCH
from vllm_ascend_spec.speculation.corpus.search import NO_TOKEN, CorpusSearch
from vllm_ascend_spec.speculation.proposer import NO_DRAFT


def indexed(documents):
    return index.build(np.array([t for each in documents for t in (*each, END)], np.int32))


def tails_of(histories):
    return torch.tensor([(each[::-1] + [NO_TOKEN] * MAX_MATCH)[:MAX_MATCH] for each in histories])


def drafts(documents, histories, k=15):
    tokens, match = CorpusSearch(indexed(documents), k, "cpu").continuations(tails_of(histories))
    found = [[token for token in row if token != NO_DRAFT] for row in tokens.tolist()]
    assert tokens.tolist() == [row + [NO_DRAFT] * (k - len(row)) for row in found]
    return list(zip(found, match[:, 0].tolist(), strict=True))


def test_the_longest_match_wins_then_the_commonest_and_no_draft_leaves_its_document():
    documents = [[1, 2, 9], [5, 2, 3, 4], [6, 2, 3, 7, 8], [6, 2, 3, 7]]
    assert drafts(documents, [[1, 2], [0, 2], [2, 9], [9, 5], [0], []]) == [
        ([9], 2),
        ([3, 7, 8], 1),
        ([], 2),
        ([2, 3, 4], 1),  # No match reaches into the document before, either.
        ([], 0),
        ([], 0),
    ]


@pytest.mark.parametrize("seed", range(40))
def test_drafts_equal_a_plain_loops(seed):
    chance = random.Random(seed)
    alphabet = [0, *chance.sample(range(1, 2**18), chance.choice([0, 1, 2, 5, 50]))]
    documents = [chance.choices(alphabet, k=chance.randint(1, 60))]

    def piece():
        document = chance.choice(documents)
        return document[chance.randrange(len(document)) :][: chance.randint(1, 40)]

    def noise():
        return chance.choices(alphabet, k=chance.randint(0, 4))

    for _ in range(chance.choice([0, 3, 20])):  # They share passages, and part after them.
        documents.append(piece() + noise() + piece())
    histories = [noise() + [2**18] * chance.randint(0, 1) + piece() for _ in range(20)]
    histories += [piece() + noise() + [2**18] * (chance.random() < 0.2) for _ in range(10)]
    k = chance.choice([1, 4, 15])
    expected = [corpora.draft(documents, history, k) for history in histories]
    assert drafts(documents, histories, k) == expected


@pytest.mark.parametrize("copies", [1, 2, 100])
def test_the_index_is_whole_and_has_at_most_two_entries_a_token(copies):
    document = np.random.default_rng(0).zipf(1.2, 20_000 // copies).clip(max=50_000).tolist()
    corpus = indexed([document] * copies)
    assert len(corpus.entries) <= 2 * len(document)
    table = corpus.table()
    assert table[table != 0].tolist() == corpus.entries.tolist()


def test_a_search_has_the_same_launches_at_any_size_and_none_is_slow_on_ascend():
    launches = []
    for size in (3, 20_000):
        search = CorpusSearch(indexed([list(range(size))]), 15, "cpu")
        tails = tails_of([[0, 1], [7]])
        with audit.observe(counts := audit.StepCounts()):
            search.continuations(tails)
        assert not counts.waits and not plain_operators.unlisted
        launches.append(counts.launches)
    assert launches[0] == launches[1] and 0 < launches[0].total() <= 32
