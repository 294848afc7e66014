"""A random but consistent engine step, from which the fallbacks take their sample inputs."""

from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.gpu.input_batch import InputBuffers

SLOTS = 6  # max_num_reqs
K = 3  # the draft length
LENGTH = 48  # max_model_len
VOCAB = 70
MAX_TOKENS = 96  # the size of a buffer with one entry for each token of a batch


def ints(high: int, *shape: int, low: int = 0, dtype: torch.dtype = torch.int32) -> Tensor:
    """Returns random integers in [low, high)."""
    return torch.randint(low, high, shape, dtype=dtype)


def per_slot(*values: float) -> Tensor:
    """Returns one of the values at random for each slot."""
    return torch.tensor(values)[torch.randint(len(values), (SLOTS,))]


class SampleState:
    """A batch of requests in the middle of a prefill, at its end, or with 0 to K draft tokens.

    It seeds torch's global generator, so the seed also fixes whatever a sample draws afterwards.
    """

    def __init__(self, seed: int) -> None:
        torch.manual_seed(seed)
        self.requests = int(ints(SLOTS + 1, low=1))
        self.slots = torch.randperm(SLOTS)[: self.requests]  # vLLM's idx_mapping

        # These have one entry for each slot, as in vLLM's RequestState.
        self.tokens = ints(4, SLOTS, LENGTH)  # few distinct tokens, so that patterns repeat
        self.prefill_len = ints(14, SLOTS, low=4)
        self.prompt_len = self.prefill_len - ints(3, SLOTS)
        decoding = ints(3, SLOTS) > 0
        self.computed = torch.where(decoding, self.prefill_len + ints(20, SLOTS), ints(3, SLOTS))
        self.total_len = torch.where(decoding, self.computed + 1, self.prefill_len)

        # These describe the scheduled batch.
        num_drafts = (ints(K + 1, SLOTS) * decoding)[self.slots]
        num_logits = num_drafts + 1
        prefill_chunk = (self.prefill_len - self.computed - ints(2, SLOTS))[self.slots]
        query_lens = torch.where(decoding[self.slots], num_logits, prefill_chunk)
        self.starts = torch.nn.functional.pad(query_lens.cumsum(0), (1, 0)).int()  # query_start_loc
        self.cu_logits = torch.nn.functional.pad(num_logits.cumsum(0), (1, 0)).int()
        self.seq_lens = self.computed[self.slots] + query_lens
        self.num_tokens = int(query_lens.sum())
        spans = torch.stack([self.seq_lens, query_lens], 1).tolist()
        self.positions = torch.cat([torch.arange(end - size, end) for end, size in spans])
        self.input_ids = ints(4, self.num_tokens)

        # These have one entry for each row of logits.
        self.rows = int(self.cu_logits[-1])
        self.row_slots = self.slots.repeat_interleave(num_logits)  # expanded_idx_mapping
        # vLLM calls this expanded_local_pos.
        self.steps = torch.cat([torch.arange(count) for count in num_logits.tolist()]).int()
        first_indices = (self.starts[1:] - num_logits).repeat_interleave(num_logits)
        self.logits_indices = (first_indices + self.steps).long()
        self.row_inputs = self.input_ids[self.logits_indices]
        self.row_positions = self.positions[self.logits_indices]
        self.logits = 3 * torch.randn(self.rows, VOCAB)

        # These are the outcome of verification.
        past_prefill = self.seq_lens >= self.prefill_len[self.slots]
        self.num_rejected = (ints(K + 1, self.requests) % num_logits).int()
        self.num_sampled = ((num_logits - self.num_rejected) * past_prefill).int()
        self.last_sampled = ints(VOCAB, SLOTS, 1, dtype=torch.int64)

    def to(self, where: torch.device) -> "SampleState":
        """Moves the tensors to a device, and returns this same object."""
        moved = {name: t.to(where) for name, t in vars(self).items() if isinstance(t, Tensor)}
        vars(self).update(moved)
        return self

    def batch(self) -> SimpleNamespace:
        """Returns the fields of vLLM's `InputBatch` that the kernels read."""
        return SimpleNamespace(
            num_reqs=self.requests,
            num_tokens=self.num_tokens,
            idx_mapping=self.slots,
            input_ids=self.input_ids,
            positions=self.positions,
            seq_lens=self.seq_lens,
            query_start_loc=self.starts,
            query_start_loc_np=np.array(self.starts.tolist()),
        )

    def buffers(self) -> SimpleNamespace:
        """Returns the fields of an `InputBuffers`, with stale values that expose a missed write."""
        buffers = SimpleNamespace(
            **vars(InputBuffers(SLOTS, MAX_TOKENS, torch.get_default_device()))
        )
        buffers.seq_lens += 7
        buffers.positions += ints(LENGTH, len(buffers.positions))
        return buffers
