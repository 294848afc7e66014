"""A random but consistent step, from which each trial takes its inputs."""

from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.gpu.input_batch import InputBuffers

SLOTS, K, LENGTH, VOCAB, TOKENS = 6, 3, 48, 70, 64


def ints(high: int, *shape: int, low: int = 0, dtype: torch.dtype = torch.int32) -> Tensor:
    return torch.randint(low, high, shape, dtype=dtype)


def choice(*values: float) -> Tensor:
    return torch.tensor(values)[torch.randint(len(values), (SLOTS,))]


class SampleState:
    """Requests in the middle of a prefill, at its end, and decoding with 0 to K drafts."""

    def __init__(self, seed: int) -> None:
        torch.manual_seed(seed)
        self.requests = n = int(ints(SLOTS + 1, low=1))
        self.slots = torch.randperm(SLOTS)[:n]
        self.tokens = ints(4, SLOTS, LENGTH)  # few kinds, so that patterns repeat
        self.prefill_len = ints(14, SLOTS, low=4)
        self.prompt_len = self.prefill_len - ints(3, SLOTS)
        decoding = ints(3, SLOTS) > 0
        self.computed = torch.where(decoding, self.prefill_len + ints(20, SLOTS), ints(3, SLOTS))
        self.total_len = torch.where(decoding, self.computed + 1, self.prefill_len)
        drafts = (ints(K + 1, SLOTS) * decoding)[self.slots]
        chunk = (self.prefill_len - self.computed - ints(2, SLOTS))[self.slots]
        lens = torch.where(decoding[self.slots], drafts + 1, chunk)
        self.starts = torch.nn.functional.pad(lens.cumsum(0), (1, 0)).int()
        self.cu_logits = torch.nn.functional.pad((drafts + 1).cumsum(0), (1, 0)).int()
        self.seq_lens = self.computed[self.slots] + lens
        self.num_tokens, self.rows = int(lens.sum()), int(self.cu_logits[-1])
        self.positions = torch.cat(
            [
                torch.arange(end - size, end)
                for end, size in torch.stack([self.seq_lens, lens], 1).tolist()
            ]
        )
        self.input_ids = ints(4, self.num_tokens)
        self.row_slots = self.slots.repeat_interleave(drafts + 1)
        self.steps = torch.cat([torch.arange(count + 1) for count in drafts.tolist()]).int()
        self.logits_indices = (self.starts[1:] - drafts - 1).repeat_interleave(drafts + 1)
        self.logits_indices = (self.logits_indices + self.steps).long()
        self.row_inputs = self.input_ids[self.logits_indices]
        self.row_positions = self.positions[self.logits_indices]
        self.logits = 3 * torch.randn(self.rows, VOCAB)
        samples = self.seq_lens >= self.prefill_len[self.slots]
        self.num_rejected = (ints(K + 1, n) % (drafts + 1)).int()
        self.num_sampled = ((drafts + 1 - self.num_rejected) * samples).int()
        self.last_sampled = ints(VOCAB, SLOTS, 1, dtype=torch.int64)

    def to(self, where: torch.device) -> "SampleState":
        moved = {name: t.to(where) for name, t in vars(self).items() if isinstance(t, Tensor)}
        vars(self).update(moved)
        return self

    def batch(self) -> SimpleNamespace:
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
        buffers = SimpleNamespace(
            **vars(InputBuffers(SLOTS, TOKENS + 32, torch.get_default_device()))
        )
        buffers.seq_lens += 7
        buffers.positions += ints(LENGTH, len(buffers.positions))
        return buffers
