"""Torch fallbacks that read and write suffix decoding's corpus of replies, in vLLM's format.

The corpus is a ring buffer of finished replies, separated by -1. Its index is two hash tables of
shape [2, buckets, entries a bucket]. The first is keyed on the 4 tokens before a place in the
corpus, and the second on the 2 tokens before it. An entry is `reply number << 32 | place`, or -1 if
it is empty.
"""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from vllm_ascend_spec.ascend.ops.fallbacks.fallback import fallback_for
from vllm_ascend_spec.ascend.ops.lookup import SHORT_KEY
from vllm_ascend_spec.speculation.lookup.matching import LONG_KEY
from vllm_ascend_spec.speculation.tensors import (
    count_to,
    leading_count,
    put_where,
    read,
    shift_right,
)


def _buckets(recent: Tensor, buckets: int, multiplier: int) -> Tensor:
    """Hashes [..., 4] tokens, newest first, to their bucket in each of the two tables.

    The result is [..., 2], and indexes the tables as if they were one.
    """
    hashes = [recent[..., 0].long() * multiplier]
    for back in range(1, LONG_KEY):
        hashes.append((hashes[-1] ^ recent[..., back]) * multiplier)
    both = torch.stack([hashes[LONG_KEY - 1], hashes[SHORT_KEY - 1]], dim=-1)
    return ((shift_right(both, 29) ^ both) & (buckets - 1)) + count_to(2, recent) * buckets


def _tokens_at(corpus: Tensor, places: Tensor) -> Tensor:
    """Returns `corpus[places]`, with -1 for a place outside the corpus."""
    inside = (places >= 0) & (places < len(corpus))
    return corpus[places * inside].where(inside, -1)


def draft(
    corpus: Tensor,  # [capacity]
    table: Tensor,  # [2, buckets, entries a bucket]
    tail: Tensor,  # [requests, max(depth, LONG_KEY)]; each request's last tokens, newest first
    depth: int,  # the longest match to look for
    count: int,  # the draft length
    multiplier: int,  # of the hash
) -> tuple[Tensor, Tensor]:
    """Returns the match lengths, and [requests, count] draft tokens with -1 where there is none.

    The candidates are the entries in a request's two buckets. They vote on the continuation token
    by token, and a candidate drops out once it disagrees with the winner.
    """
    per_bucket = table.shape[2]
    entries = table.flatten(0, 1)[_buckets(tail, table.shape[1], multiplier)].flatten(1)
    places = entries & 0xFFFFFFFF  # [requests, candidates]
    order = count_to(2 * per_bucket, tail)
    before = _tokens_at(corpus, places[..., None] - 1 - count_to(depth, tail))
    sizes = leading_count(before == tail[:, None, :depth])
    after = _tokens_at(corpus, places[..., None] + count_to(count, tail)).long()
    long_enough = sizes >= torch.where(order < per_bucket, LONG_KEY, SHORT_KEY)
    is_candidate = (entries >= 0) & long_enough & (after[..., 0] >= 0)
    # Both buckets may hold the same place, which counts once.
    repeats = (
        (places[:, :, None] == places[:, None]) & is_candidate[:, None] & (order < order[:, None])
    )
    is_candidate &= ~repeats.any(dim=-1)

    # Each candidate holds one election, among the candidates whose match is at least as long.
    # `voters` is [requests, elections, candidates].
    voters = is_candidate[:, None] & (sizes[:, None] >= sizes[:, :, None])
    num_voters = voters.sum(dim=-1).clamp(min=1)
    newer = (entries[:, :, None] > entries[:, None]).sum(dim=-1)  # ties go to the newest entry
    chains = []
    votes = torch.zeros_like(sizes)
    for token in after.unbind(-1):
        voters = voters & (token >= 0)[:, None]
        agree = token[:, :, None] == token[:, None]
        support = (voters[:, :, None] & agree[:, None]).sum(dim=-1) * voters
        most = support.amax(dim=-1)
        winner = (support * len(order) + newer[:, None]).float().argmax(dim=-1)
        chains.append(token.gather(1, winner).where(most > 0, -1))
        voters = voters & (token[:, None] == chains[-1][..., None])
        votes = votes + most

    # The election with the most votes per voter wins, and then the longest match. Unequal shares
    # differ by more than 1 / candidates^2, so scaling by that keeps them apart as integers.
    share = votes * len(order) ** 2 // num_voters
    best = (
        torch.where(is_candidate, share * (depth + 1) + sizes, -1)
        .float()
        .argmax(dim=1, keepdim=True)
    )
    drafts = torch.stack(chains, dim=-1).gather(1, best[..., None].expand(-1, 1, count))
    return (sizes * is_candidate).gather(1, best)[:, 0], drafts[:, 0]


def _last_of_each(cells: Tensor, wanted: Tensor) -> Tensor:
    """Marks the wanted writes that are the last to their cell. The first must be unwanted.

    The first write's key is then 0, which closes the last run of the sorted keys.
    """
    keys = (cells + 1) * wanted
    order = count_to(len(cells), cells)
    # The vector cores sort only floats, so this is a radix sort on digits that a float holds.
    for digit in (keys & 0xFFFF, shift_right(keys, 16)):
        order = order[digit[order].float().argsort(stable=True)]
    rise = torch.cat([keys[order], keys[:1]]).diff()
    return wanted & (torch.empty_like(order).index_copy_(0, order, rise) != 0)


@fallback_for("spec_decode.suffix.speculator._suffix_ingest_kernel", title="storing replies")
def ingest(
    grid: tuple[int, int],  # the number of replies, and the blocks that the longest may span
    token_ids: Tensor,
    token_ids_stride: int,
    documents: Tensor,  # [2 * count]; each reply's slot, and where it starts in `token_ids`
    count: int,
    total_len: Tensor,
    corpus: Tensor,
    capacity: int,
    head: Tensor,  # [1]; where the next reply goes in the corpus
    number: Tensor,  # [1]; the next reply's number
    head_out: Tensor,
    number_out: Tensor,
    table: Tensor,
    HASH_MUL: int,
    BLOCK: int,
    **constants: Any,
) -> None:
    """Appends finished replies to the corpus, and indexes them."""
    offsets = count_to(min(grid[1] * BLOCK, token_ids.shape[1]) + 1, corpus)
    key_sizes = LONG_KEY - count_to(2, corpus) * (LONG_KEY - SHORT_KEY)
    # The replies go in order, since each starts where the last one stopped and may overwrite it.
    # The loop costs launches only in a step in which a request has finished.
    for slot, first in documents.long().view(count, 2, 1):
        end = total_len[slot]
        first = torch.maximum(first, end - (capacity - 1))
        size = (end - first).clamp(min=0)
        head = head * (head + size < capacity)  # a reply that does not fit starts again at 0
        tokens = read(token_ids, slot, first + offsets)
        put_where(corpus, head + offsets, tokens.where(offsets < size, -1), offsets <= size)

        recent = tokens[(offsets[:, None] - 1 - count_to(LONG_KEY, corpus)).clamp(min=0)]
        cells = (
            _buckets(recent, table.shape[1], HASH_MUL) * table.shape[2] + number % table.shape[2]
        )
        indexed = (offsets < size)[:, None] & (offsets[:, None] >= key_sizes)
        entries = (number * 2**32 + head + offsets).repeat_interleave(2)
        last = _last_of_each(cells.flatten(), indexed.flatten())
        put_where(table, cells.flatten(), entries, last)
        head = head + size + 1
        number = number + 1
    head_out.copy_(head)
    number_out.copy_(number)


@ingest.triton_body
def _(call: SimpleNamespace) -> None:
    from vllm_ascend_spec.ascend.ops.lookup.corpus import WRITERS, add_replies  # needs Triton

    add_replies[(WRITERS,)](
        call.token_ids,
        call.token_ids_stride,
        call.documents,
        call.count,
        call.total_len,
        call.corpus,
        call.capacity,
        call.head,
        call.number,
        call.head_out,
        call.number_out,
        call.table,
        call.table.shape[1],
        call.HASH_MUL,
    )
