"""What verification takes and gives."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d


class Rule(IntEnum):
    """How a sampled request judges its drafts. Greedy and seeded requests always match."""

    MATCH = 0  # draw as plain decoding does, and accept a draft that equals the draw
    RATIO = 1  # accept with probability p / q (Leviathan et al. 2023, arXiv:2211.17192)
    BLOCK = 2  # judge the drafts jointly (Sun et al. 2024, arXiv:2403.10444)


class Rows(NamedTuple):
    """A ragged batch. A request with n rows has n - 1 drafts; plain decoding is n = 1."""

    logits: Tensor  # [rows, vocab]; bfloat16, float16 or float32
    inputs: Tensor  # [rows], int32; a row's draft is the next row's input, and -1 is none
    positions: Tensor  # [rows], int64
    first_rows: Tensor  # [requests], int32
    end_rows: Tensor  # [requests], int32
    slots: Tensor  # [requests], int64; indexes Sampling's tensors
    width: int  # no request has more rows
    # [requests], on the host: each one's rows. None where only the device knows, as in a graph.
    sizes: np.ndarray | None = None

    def most_rows(self) -> np.ndarray:
        """[requests]: what the host must plan for."""
        return np.full(len(self.slots), self.width) if self.sizes is None else self.sizes

    def of_requests(self, chosen: slice | np.ndarray) -> "Rows":
        index = chosen if isinstance(chosen, slice) else async_tensor_h2d(chosen, self.slots.device)
        first, end, slots = (t[index] for t in (self.first_rows, self.end_rows, self.slots))
        sizes = None if self.sizes is None else self.sizes[chosen]
        return self._replace(first_rows=first, end_rows=end, slots=slots, sizes=sizes)


@dataclass(frozen=True, slots=True)
class Sampling:
    temperature: Tensor  # [slots], float32; 0 is greedy
    top_k: Tensor  # [slots], int32; the vocabulary's size is off
    top_p: Tensor  # [slots], float32
    min_p: Tensor  # [slots], float32
    seeds: Tensor  # [slots], int64
    seeded: Tensor  # [slots], bool; takes the rule MATCH, as when the user chose the seed
    rule: Rule = Rule.MATCH
    draft_logits: Tensor | None = None  # [slots, k, vocab], before temperature; None is one-hot
    # What the host knows about the batch, so that a body can leave work out.
    any_sampled: bool = True
    any_filtered: bool = True


class VerifyOutput(NamedTuple):
    tokens: Tensor  # [requests, width], int64; -1 past num_tokens
    num_tokens: Tensor  # [requests], int32; accepted drafts, plus one
    unusable: Tensor  # [requests], int32; 1 where the last row's largest logit is not finite
    rows_read: Tensor  # [requests], int32

    @classmethod
    def joined(cls, verdicts: "list[VerifyOutput]") -> "VerifyOutput":
        if len(verdicts) == 1:
            return verdicts[0]
        return cls._make(map(torch.cat, zip(*verdicts, strict=True)))
