"""The inputs and the output of verification."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.config import SpeculativeConfig
from vllm.utils.torch_utils import async_tensor_h2d


class Rule(IntEnum):
    """How a sampled request accepts draft tokens. Greedy and seeded requests always use MATCH.

    Here and in the kernels, p is the target's distribution and q is the drafter's.
    """

    MATCH = 0  # draw as plain decoding does, and accept a draft token that equals the draw
    RATIO = 1  # accept with probability p / q (Leviathan et al. 2023, arXiv:2211.17192)
    BLOCK = 2  # test the draft tokens jointly (Sun et al. 2024, arXiv:2403.10444)

    @classmethod
    def of(cls, spec: SpeculativeConfig | None) -> "Rule":
        if spec is not None and spec.rejection_sample_method == "block":
            return cls.BLOCK
        if spec is not None and spec.draft_sample_method == "probabilistic":
            return cls.RATIO
        # MATCH accepts a one-hot draft token as often as any rule does, and it draws the same token
        # as plain decoding.
        return cls.MATCH


class Rows(NamedTuple):
    """A ragged batch of the target's logits.

    A request with n rows has n - 1 draft tokens. Plain decoding is the case n = 1.
    """

    logits: Tensor  # [rows, vocab]; bfloat16, float16 or float32
    # [rows], int32; the input token ids. A row verifies the next row's input as its draft token,
    # and -1 marks a missing draft token.
    inputs: Tensor
    positions: Tensor  # [rows], int64
    first_rows: Tensor  # [requests], int32
    end_rows: Tensor  # [requests], int32; one past each request's last row
    slots: Tensor  # [requests], int64; indexes Sampling's tensors
    width: int  # an upper bound on the rows of one request
    # [requests], on the host; each request's number of rows. It is None where only the device knows
    # them, as in a captured graph.
    sizes: np.ndarray | None = None

    def most_rows(self) -> np.ndarray:
        """Returns [requests]: the host's upper bound on each request's number of rows."""
        return np.full(len(self.slots), self.width) if self.sizes is None else self.sizes

    def of_requests(self, chosen: slice | np.ndarray) -> "Rows":
        """Returns the batch of the chosen requests, which shares this batch's logits."""
        index = chosen if isinstance(chosen, slice) else async_tensor_h2d(chosen, self.slots.device)
        first, end, slots = (t[index] for t in (self.first_rows, self.end_rows, self.slots))
        sizes = None if self.sizes is None else self.sizes[chosen]
        return self._replace(first_rows=first, end_rows=end, slots=slots, sizes=sizes)


@dataclass(frozen=True, slots=True)
class Sampling:
    """The sampling parameters of every request slot."""

    temperature: Tensor  # [slots], float32; 0 is greedy
    top_k: Tensor  # [slots], int32; the vocabulary size turns it off
    top_p: Tensor  # [slots], float32
    min_p: Tensor  # [slots], float32
    seeds: Tensor  # [slots], int64
    seeded: Tensor  # [slots], bool; forces Rule.MATCH, as when the user chose the seed
    rule: Rule = Rule.MATCH
    # [slots, k, vocab], before temperature. None means that q is one-hot on each draft token.
    draft_logits: Tensor | None = None
    # [slots], float32; q's temperature, if it differs from p's. It is 0 only where p's is.
    draft_temperature: Tensor | None = None
    # The host clears these when it knows that no request samples, or that none uses top-k, top-p or
    # min-p. An implementation may then skip that work.
    any_sampled: bool = True
    any_filtered: bool = True


class VerifyOutput(NamedTuple):
    tokens: Tensor  # [requests, width], int64; -1 past num_tokens
    num_tokens: Tensor  # [requests], int32; the accepted draft tokens, plus one
    # [requests], int32; 1 where the last token came from a row whose largest logit is not finite.
    unusable: Tensor
    rows_read: Tensor  # [requests], int32; the rows of logits read, which differs by implementation

    @classmethod
    def joined(cls, outputs: "list[VerifyOutput]") -> "VerifyOutput":
        """Concatenates the outputs along the requests."""
        if len(outputs) == 1:
            return outputs[0]
        return cls._make(map(torch.cat, zip(*outputs, strict=True)))
