"""The worker's part of drafting from a grammar: it picks each request's row of the step's table."""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.states import RequestState

from vllm_ascend_spec.speculation.grammar.table import (
    ANY_TOKEN,
    DRAFT,
    MATCH,
    MAX_ROWS,
    TOKEN,
    DraftTable,
)
from vllm_ascend_spec.speculation.lookup.source import Candidates, DraftSource
from vllm_ascend_spec.speculation.proposer import NO_DRAFT, Step
from vllm_ascend_spec.speculation.tensors import count_to, leading_count, read
from vllm_ascend_spec.speculation.tuner.sources import CERTAIN, Source
from vllm_ascend_spec.upstream import carriers

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import GrammarOutput


_TRUSTED = 0.6 * CERTAIN  # Tokens with such a record are worth their rows after a grammar's.
_BEATS_A_DRAWN_DRAFT = 4  # So many tokens from a grammar are worth more than a drafter's own.


def yields_to(
    other: Tensor, chance: Tensor, own: Tensor, is_drawn: Tensor | None = None, drawn_k: int = 0
) -> Tensor:
    """Returns [requests, 1] of whether a grammar's `own` draft should give way to `other`.

    A grammar is surer than any other source, but it stops at each value. So it yields to a trusted
    draft that starts with all of its tokens and goes on. Looking at drawn tokens would bias their
    verification, so where `is_drawn` the lengths alone decide. At most `drawn_k` are drawn.
    """
    count = leading_count(own >= 0)[:, None]
    same = leading_count((other == own) | (own < 0))[:, None] == own.shape[1]
    goes_on = same & (leading_count(other >= 0)[:, None] > count) & (chance >= _TRUSTED)
    if is_drawn is None:
        return goes_on
    is_short = (count < min(drawn_k, _BEATS_A_DRAWN_DRAFT)) & (other[:, :1] >= 0)
    return is_short.where(is_drawn, goes_on)


class GrammarSource(DraftSource):
    """It keeps nothing from one step to the next, so a request may change or lose its slot."""

    label = Source.GRAMMAR
    max_work = 1  # Picking rows is so cheap that one graph serves every batch.

    def __init__(self, req_states: RequestState, max_k: int) -> None:
        self._states = req_states
        self._table: DraftTable = {}
        slots, width = req_states.max_num_reqs, DRAFT + max_k
        num_starts = slots * (max_k + 2)
        num_rows = slots * (max_k + 1) * MAX_ROWS
        # One buffer holds both tensors, so that a step takes one upload.
        self._buffer = torch.zeros(
            num_starts + num_rows * width, dtype=torch.int32, device=req_states.device
        )
        # [slots, max_k + 2]: where the rows for each number of accepted tokens start, and then end.
        self._starts = self._buffer[:num_starts].view(slots, -1)
        self._rows = self._buffer[num_starts:].view(num_rows, width)

    @property
    def is_idle(self) -> bool:
        return not self._table

    def serves(self, batch: InputBatch) -> bool:
        return bool(self._table)

    def select_work(self, batch: InputBatch) -> int:
        return 1

    def receive(self, grammar_output: "GrammarOutput | None") -> None:
        """Uploads the table that came with a step's bitmask. It runs before each sampling."""
        table = carriers.draft_table_in(grammar_output) or {}
        if not (table or self._table):
            return
        self._table = table
        starts = np.zeros(self._starts.shape, dtype=np.int32)
        parts, end = [starts.reshape(-1)], 0
        for request, (sizes, rows) in table.items():
            if len(rows):
                own = starts[self._states.req_id_to_index[request]]
                own[1 : 1 + len(sizes)] = sizes
                own[0] = end
                own.cumsum(out=own)
                parts.append(rows.reshape(-1))
                end += len(rows)
        values = np.concatenate(parts)
        async_tensor_h2d(values, out=self._buffer[: len(values)])

    def candidates(self, step: Step) -> Candidates:
        slots = step.input_batch.idx_mapping.long()
        sampled = step.num_sampled[:, None].long()
        # Both are [requests, 1]. They are equal for a request that has sampled nothing.
        first = read(self._starts, slots[:, None], sampled - 1).long()
        end = read(self._starts, slots[:, None], sampled)
        places = first + count_to(MAX_ROWS, first)  # [requests, MAX_ROWS]
        tokens = self._rows.view(-1)[places * (places < end) * self._rows.shape[1] + TOKEN]
        is_other = (tokens != step.last_sampled[slots]) & (tokens != ANY_TOKEN)
        place = first + leading_count(is_other)[:, None]
        is_found = place < end
        row = self._rows[(place * is_found)[:, 0]].long()
        return Candidates(row[:, DRAFT:].where(is_found, NO_DRAFT), row[:, MATCH, None] * is_found)
