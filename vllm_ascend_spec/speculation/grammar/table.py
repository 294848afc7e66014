"""The table by which a worker drafts from a grammar, in a step whose outcome the host cannot know.

To make a step's bitmask, vLLM's scheduler already waits for the reply so far and for the draft
tokens that the step verifies. Only two things are still open: how many of those are accepted, and
which token follows them. So the table has a draft for each likely pair, and the device picks one.
"""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from vllm_ascend_spec.speculation.tuner.sources import CONFIDENT_MATCH

MAX_ROWS = 32  # So many tokens get a row after each number of accepted draft tokens.
_NO_DRAFT = -1  # As in proposer.py, whose import would load vLLM's runner into the scheduler.
ANY_TOKEN = -1  # A row for this comes last, and serves the tokens that have none.
TOKEN, MATCH, DRAFT = 0, 1, 2  # The columns of a row. The draft takes all from its first.
# The least chance of a draft's first token -> the length of match that the draft is worth.
_GRADES = {0.9: CONFIDENT_MATCH, 0.55: CONFIDENT_MATCH - 1, 0.0: 1}


class Draft(NamedTuple):
    tokens: tuple[int, ...]
    chance: float  # That its first token is right.


class RequestTable(NamedTuple):
    sizes: list[int]  # The number of rows for no accepted draft token, for one, and so on.
    rows: np.ndarray  # [sum(sizes), DRAFT + max_k] of int32


# It has every request whose grammar may draft, even in a step that gives it no rows.
DraftTable: TypeAlias = Mapping[str, RequestTable]


def as_rows(drafts: Mapping[int, Draft], max_k: int) -> np.ndarray:
    """`drafts` maps a sampled token to what follows it."""
    rows = np.full((len(drafts), DRAFT + max_k), _NO_DRAFT, dtype=np.int32)
    for row, (token, (tokens, chance)) in zip(rows, drafts.items(), strict=True):
        match = next(match for least, match in _GRADES.items() if chance >= least)
        row[: DRAFT + len(tokens)] = token, match, *tokens
    return rows
