"""A group's padding, masks and tables, against plain attention."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from vllm_ascend_spec.ascend.attention.paged.metadata import Group
from vllm_ascend_spec.ascend.runtime.graph import LatestBatch

BLOCK, HEADS = 128, 4


@given(
    st.lists(st.tuples(st.integers(1, 40), st.integers(0, 300)), min_size=1, max_size=3),
    st.booleans(),
    st.booleans(),
    st.sampled_from([64, 128]),
    st.none() | st.integers(1, 200),
    st.booleans(),
)
def test_a_group_attends_as_it_should_whatever_lies_in_blocks_that_are_not_its_own(
    requests, masked, sample_in_graph, size, window, causal
):
    torch.manual_seed(0)
    query_lens, lengths = [rows for rows, _ in requests], list(map(sum, requests))
    query, caches = torch.randn(sum(query_lens), HEADS, size), torch.randn(2, 14, BLOCK, 2 * size)
    caches[:, [0, 13]] = torch.nan  # the null block, and another request's
    own = torch.randperm(12).view(3, 4)[: len(requests)].int() + 1
    table = own.clone()
    for row, (_, computed), length in zip(table, requests, lengths, strict=True):
        row[: max(computed - (window or length) + 1, 0) // BLOCK] = 0
        row[-(-length // BLOCK) :] = 13
    bounds = [length + 100 * masked for length in lengths]
    starts = torch.tensor([0, *query_lens]).cumsum(0).int()
    where = (bounds, table, BLOCK, torch.tensor(lengths).int(), starts)
    # A graph knows only the most rows that a request may have, and has room for them all.
    sample_in_graph &= masked and len(requests) > 1
    planned = [max(query_lens) + 1] * len(requests) if sample_in_graph else query_lens
    kind = masked, size == 128 and not masked, sample_in_graph or len(set(query_lens)) > 1
    group = Group(slice(0, sum(planned)), planned, *where, *kind, LatestBatch())
    padded = torch.cat([query, torch.randn(sum(planned) - len(query), HEADS, size)])
    causal |= not masked  # only a block of drafts is not
    group.attend(padded, *caches, window, 0.2, output := torch.empty_like(padded), causal)
    got = output[: len(query)].split(query_lens)

    for rows, found, blocks, length in zip(query.split(query_lens), got, own, lengths, strict=True):
        k, v = (cache[blocks].view(-1, 2, size)[:length].transpose(0, 1) for cache in caches)
        back = torch.arange(length - len(rows), length)[:, None] - torch.arange(length)
        seen = ((back >= 0) | (not causal)) & (back < (window or length))
        wanted = torch.nn.functional.scaled_dot_product_attention(
            rows.transpose(0, 1), k, v, seen, scale=0.2, enable_gqa=True
        )
        torch.testing.assert_close(found, wanted.transpose(0, 1), atol=1e-4, rtol=0)
