"""Triton kernels that read and write suffix decoding's corpus.

fallbacks/corpus.py describes the format. Scattered reads clamp their indices and take no mask,
because vllm-ascend found that a mask carried round a loop does not compile for the chip.
"""

from typing import TypeAlias

import triton
import triton.language as tl

from vllm_ascend_spec.ascend.ops import lookup
from vllm_ascend_spec.speculation.lookup import matching

T: TypeAlias = tl.tensor
SLOTS = tl.constexpr(8)  # the entries in a hash bucket
LONG_KEY, SHORT_KEY = tl.constexpr(matching.LONG_KEY), tl.constexpr(lookup.SHORT_KEY)
WRITERS = 3  # the grid size of `add_replies`


@triton.jit
def _bucket(row: T, end: T, key_size: T, buckets: T, MULTIPLIER: tl.constexpr) -> T:
    """Returns the hash bucket of the `key_size` tokens before `end`."""
    mixed = tl.cast(0, tl.int64)
    for back in range(key_size):
        mixed = (mixed ^ tl.load(row + tl.maximum(end - 1 - back, 0)).to(tl.int64)) * MULTIPLIER
    return (((mixed >> 29) ^ mixed) & (buckets - 1)).to(tl.int32)


@triton.jit
def _tokens_at(corpus: T, capacity: T, places: T) -> T:
    """Returns `corpus[places]`, with -1 for a place outside the corpus."""
    inside = tl.minimum(tl.maximum(places, 0), capacity - 1)
    return tl.where(inside == places, tl.load(corpus + inside), -1)


@triton.jit
def _elect(corpus: T, capacity: T, places: T, newer: T, voters: T, count: T) -> tuple[T, T, T]:
    """Lets the candidates vote on up to `count` draft tokens, one token at a time.

    Returns the total votes for the winning tokens, a place in the corpus that continues with all of
    them, and how many there are. Ties go to the newest candidate.
    """
    votes, start, found = 0, 0, 0
    for step in range(count):
        if found == step:  # Triton has no `break`
            tokens = _tokens_at(corpus, capacity, places + step)
            voters = tl.where(tokens >= 0, voters, 0.0)
            agree = tokens[:, None] == tokens[None, :]
            support = tl.sum(tl.where(agree, voters[None, :], 0.0), axis=1) * voters
            most = tl.max(support, axis=0)
            standing = support * (2 * SLOTS) + newer
            wins = standing == tl.max(standing, axis=0)
            voters = tl.where(tokens == tl.max(tl.where(wins, tokens, -1), axis=0), voters, 0.0)
            start = tl.where(most > 0.0, tl.max(tl.where(wins, places, 0), axis=0), start)
            votes, found = votes + most.to(tl.int32), found + (most > 0.0).to(tl.int32)
    return votes, start, found


@triton.jit
def best_reply(
    corpus: T,
    capacity: T,
    table_words: T,  # the index as int32: each entry's place, then its reply number
    buckets: T,
    row: T,  # the request's history
    length: T,  # the tokens in that history
    depth: T,  # the longest match to look for
    count: T,  # the draft length
    MULTIPLIER: tl.constexpr,
) -> tuple[T, T, T]:
    """Finds the best continuation of one request in the corpus.

    Returns the match's length (0 if there is none), where its draft tokens start in the corpus, and
    how many there are.
    """
    order = tl.arange(0, 2 * SLOTS)
    by_long_key = _bucket(row, length, LONG_KEY, buckets, MULTIPLIER) * SLOTS
    by_short_key = (buckets + _bucket(row, length, SHORT_KEY, buckets, MULTIPLIER) - 1) * SLOTS
    entries = table_words + 2 * (order + tl.where(order < SLOTS, by_long_key, by_short_key))
    places, replies = tl.load(entries), tl.load(entries + 1)  # both are -1 in an empty entry
    alive = tl.where(_tokens_at(corpus, capacity, places) >= 0, 1.0, 0.0)
    sizes = alive * 0.0
    for back in range(tl.minimum(depth, length)):
        before = _tokens_at(corpus, capacity, places - 1 - back)
        alive = tl.where(before == tl.load(row + length - 1 - back), alive, 0.0)
        sizes += alive
    sizes = tl.where(sizes >= tl.where(order < SLOTS, 1.0 * LONG_KEY, 1.0 * SHORT_KEY), sizes, 0.0)
    # Both buckets may hold the same place, which counts once.
    repeats = (places[:, None] == places[None, :]) & (order[None, :] < order[:, None])
    sizes = tl.where(tl.max(tl.where(repeats, sizes[None, :], 0.0), axis=1) > 0.0, 0.0, sizes)
    later = (replies[:, None] == replies[None, :]) & (places[:, None] > places[None, :])
    newer = tl.sum(tl.where((replies[:, None] > replies[None, :]) | later, 1.0, 0.0), axis=1)

    # Each match length gets one election, longest first. The most votes per voter wins.
    best_size, best_start, best_found, best_votes, best_electorate = 0, 0, 0, 0, 1
    size = tl.max(sizes, axis=0)
    for _ in range(2 * SLOTS):
        if size > 0.0:
            voters = tl.where(sizes >= size, 1.0, 0.0)
            electorate = tl.sum(voters, axis=0).to(tl.int32)
            votes, start, found = _elect(corpus, capacity, places, newer, voters, count)
            if votes * best_electorate > best_votes * electorate:
                best_size, best_start, best_found = size.to(tl.int32), start, found
                best_votes, best_electorate = votes, electorate
            size = tl.max(sizes * (1.0 - voters), axis=0)
    return best_size, best_start, best_found


@triton.jit(do_not_specialize=["stride", "documents", "count", "capacity", "buckets"])
def add_replies(
    token_ids: T,  # [slots, stride]
    stride: T,
    documents: T,  # [2 * count]; each reply's slot, and where it starts in `token_ids`
    count: T,
    total_len: T,
    corpus: T,  # [capacity]
    capacity: T,
    head: T,  # [1]; where the next reply goes in the corpus
    number: T,  # [1]; the next reply's number
    head_out: T,
    number_out: T,
    table: T,  # [2, buckets, SLOTS]
    buckets: T,
    MULTIPLIER: tl.constexpr,
) -> None:
    """Appends finished replies to the corpus, and indexes them.

    Programs 0 and 1 each write one hash table, and program 2 writes the corpus. Each goes token by
    token in order, so the newest write wins without an atomic operation.
    """
    writer, place, reply = tl.program_id(0), tl.load(head).to(tl.int32), tl.load(number)
    for document in range(count):
        slot = tl.load(documents + 2 * document).to(tl.int64)
        end = tl.load(total_len + slot)
        first = tl.maximum(tl.load(documents + 2 * document + 1), end - (capacity - 1))
        row, size = token_ids + slot * stride + first, tl.maximum(end - first, 0)
        place = tl.where(place + size < capacity, place, 0)
        if writer == 2:
            for offset in range(size):
                tl.store(corpus + place + offset, tl.load(row + offset))
            tl.store(corpus + place + size, -1)
        else:
            key_size = tl.where(writer == 0, LONG_KEY, SHORT_KEY)
            for offset in range(key_size, size):
                bucket = writer * buckets + _bucket(row, offset, key_size, buckets, MULTIPLIER)
                tl.store(table + bucket * SLOTS + reply % SLOTS, (reply << 32) + place + offset)
        place, reply = place + size + 1, reply + 1
    if writer == 2:
        tl.store(head_out, place.to(tl.int64))
        tl.store(number_out, reply)
