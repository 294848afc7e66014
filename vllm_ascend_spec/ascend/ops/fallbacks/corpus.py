"""Stand-ins for suffix decoding's corpus of finished replies, in upstream's format.

The corpus is a ring of replies with -1 between them. Its index is [2, buckets, slots], keyed on
the 4 and on the 2 tokens before a place; an entry is (reply number << 32 | place), or -1.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_ascend_spec.ascend.ops.fallbacks.fallback import fallback_for
from vllm_ascend_spec.speculation.tensors import (
    count_to,
    leading_count,
    put_where,
    read,
    shift_right,
)

LONG_KEY, SHORT_KEY = 4, 2


def _buckets(recent: Tensor, buckets: int, multiplier: int) -> Tensor:
    """[..., 2]: rows of the flattened index, from [..., 4] tokens with the newest first."""
    hashes = [recent[..., 0].long() * multiplier]
    for back in range(1, LONG_KEY):
        hashes.append((hashes[-1] ^ recent[..., back]) * multiplier)
    both = torch.stack([hashes[LONG_KEY - 1], hashes[SHORT_KEY - 1]], dim=-1)
    return ((shift_right(both, 29) ^ both) & (buckets - 1)) + count_to(2, recent) * buckets


def _tokens_at(corpus: Tensor, places: Tensor) -> Tensor:
    inside = (places >= 0) & (places < len(corpus))
    return corpus[places * inside].where(inside, -1)


def draft(
    corpus: Tensor, table: Tensor, tail: Tensor, depth: int, count: int, multiplier: int
) -> tuple[Tensor, Tensor]:
    """The match's length and [requests, count] drafts (-1 for none), given each request's last
    tokens with the newest first."""
    per_bucket = table.shape[2]
    entries = table.flatten(0, 1)[_buckets(tail, table.shape[1], multiplier)].flatten(1)
    places, order = entries & 0xFFFFFFFF, count_to(2 * per_bucket, tail)  # [requests, candidates]
    before = _tokens_at(corpus, places[..., None] - 1 - count_to(depth, tail))
    sizes = leading_count(before == tail[:, None, :depth])
    after = _tokens_at(corpus, places[..., None] + count_to(count, tail)).long()
    long_enough = sizes >= torch.where(order < per_bucket, LONG_KEY, SHORT_KEY)
    real = (entries >= 0) & long_enough & (after[..., 0] >= 0)
    repeats = (places[:, :, None] == places[:, None]) & real[:, None] & (order < order[:, None])
    real &= ~repeats.any(dim=-1)

    # One election for each candidate, among those that match at least as much as it does.
    voters = real[:, None] & (sizes[:, None] >= sizes[:, :, None])
    electorate = voters.sum(dim=-1).clamp(min=1)
    newer = (entries[:, :, None] > entries[:, None]).sum(dim=-1)
    chains, votes = [], torch.zeros_like(sizes)
    for token in after.unbind(-1):
        voters = voters & (token >= 0)[:, None]
        agree = token[:, :, None] == token[:, None]
        support = (voters[:, :, None] & agree[:, None]).sum(dim=-1) * voters
        most = support.amax(dim=-1)
        winner = (support * len(order) + newer[:, None]).float().argmax(dim=-1)
        chains.append(token.gather(1, winner).where(most > 0, -1))
        voters = voters & (token[:, None] == chains[-1][..., None])
        votes = votes + most

    # The largest share of the votes wins, then the longest match. Shares of so few voters
    # differ by more than 1 / candidates^2.
    share = votes * len(order) ** 2 // electorate
    best = torch.where(real, share * (depth + 1) + sizes, -1).float().argmax(dim=1, keepdim=True)
    drafts = torch.stack(chains, dim=-1).gather(1, best[..., None].expand(-1, 1, count))
    return (sizes * real).gather(1, best)[:, 0], drafts[:, 0]


def longest_reply(states: Any, finished: Iterable[str], most_drafts: int) -> int:
    """The host's bound on the tokens that any of these requests adds to the corpus."""
    slots = [states.req_id_to_index[each] for each in finished if each in states.req_id_to_index]
    # The host's count is from before the last step, which ran one token and drew up to k + 1.
    known = np.maximum(states.num_computed_tokens_np[slots] + 1, states.prefill_len.np[slots])
    prompt_kept = LONG_KEY - 1
    return int((known - states.prompt_len.np[slots]).max(initial=0)) + most_drafts + 1 + prompt_kept


def _last_of_each(cells: Tensor, wanted: Tensor) -> Tensor:
    """Which wanted places are the last with their cell. The first place must be unwanted."""
    keys, order = (cells + 1) * wanted, count_to(len(cells), cells)
    for digit in (keys & 0xFFFF, shift_right(keys, 16)):  # the vector cores sort only floats
        order = order[digit[order].float().argsort(stable=True)]
    rise = torch.cat([keys[order], keys[:1]]).diff()
    return wanted & (torch.empty_like(order).index_copy_(0, order, rise) != 0)


@fallback_for("spec_decode.suffix.speculator._suffix_ingest_kernel", has_triton_body=True)
def ingest(
    grid: tuple[int, int],  # the replies, and the blocks that the longest may have
    token_ids: Tensor,
    token_ids_stride: int,
    documents: Tensor,  # [2 * count]; each one's slot and first place
    count: int,
    total_len: Tensor,
    corpus: Tensor,
    capacity: int,
    head: Tensor,
    number: Tensor,
    head_out: Tensor,
    number_out: Tensor,
    table: Tensor,
    HASH_MUL: int,
    BLOCK: int,
    in_triton: bool = False,
    **constants: Any,
) -> None:
    if in_triton:
        from vllm_ascend_spec.ascend.ops.lookup.corpus import WRITERS, add_replies  # needs Triton

        replies = (token_ids, token_ids_stride, documents, count, total_len)
        ring = (corpus, capacity, head, number, head_out, number_out)
        add_replies[(WRITERS,)](*replies, *ring, table, table.shape[1], HASH_MUL)
        return
    offsets = count_to(min(grid[1] * BLOCK, token_ids.shape[1]) + 1, corpus)
    key_sizes = LONG_KEY - count_to(2, corpus) * (LONG_KEY - SHORT_KEY)
    # In order, once a reply ends: each starts where the last one stopped, and may overwrite it.
    for slot, first in documents.long().view(count, 2, 1):
        end = total_len[slot]
        first = torch.maximum(first, end - (capacity - 1))
        size = (end - first).clamp(min=0)
        head = head * (head + size < capacity)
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
        head, number = head + size + 1, number + 1
    head_out.copy_(head)
    number_out.copy_(number)
