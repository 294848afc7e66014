"""Batches to verify, and the three bodies that verify them."""

from dataclasses import replace

import numpy as np
import torch

from vllm_ascend_spec.ascend.ops.verify import (
    Rows,
    Rule,
    Sampling,
    ascend_body,
    cpu_body,
    torch_body,
)

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def moved(where, rows, sampling):
    def move(value):
        return value.to(where) if torch.is_tensor(value) else value

    fields = {name: move(getattr(sampling, name)) for name in sampling.__slots__}
    return Rows._make(map(move, rows)), Sampling(**fields)


def on_the_device(body, **options):
    def verify(*batch):
        verdict = body(*moved(DEVICE, *batch), **options)
        return verdict._make(field.cpu() for field in verdict)

    return verify


# Each takes and gives tensors on the CPU.
BODIES = {
    "torch": on_the_device(torch_body.verify),
    "cpp": cpu_body.verify,
    "ascend": on_the_device(ascend_body.verify, cores=40),
}


def settings(slots, vocab, temperature=1.0, top_k=None, top_p=1.0, min_p=0.0, **others):
    return Sampling(
        torch.full((slots,), float(temperature)),
        torch.full((slots,), top_k or vocab, dtype=torch.int32),
        torch.full((slots,), float(top_p)),
        torch.full((slots,), float(min_p)),
        seeds=torch.randint(-(2**63), 2**63 - 1, (slots,)),
        seeded=torch.zeros(slots, dtype=torch.bool),
        **others,
    )


def even_rows(logits, drafts, first_position=0):
    """From [requests, width, vocab] and [requests, width - 1]."""
    requests, width, _ = logits.shape
    first = torch.arange(requests, dtype=torch.int32) * width
    inputs = torch.nn.functional.pad(drafts, (1, 0)).flatten().int()
    positions = (
        (torch.arange(width) + first_position).expand(requests, width).flatten().contiguous()
    )
    slots = torch.arange(requests)
    return Rows(logits.flatten(0, 1), inputs, positions, first, first + width, slots, width)


def ragged_rows(sizes, vocab, on_host):
    ends, count = torch.tensor(sizes).cumsum(0).int(), sum(sizes)
    logits = torch.randn(count, vocab)
    inputs, first = logits.argmax(dim=1).roll(1).int(), ends - torch.tensor(sizes).int()
    known = (max(sizes), np.array(sizes) if on_host else None)
    return Rows(logits, inputs, torch.arange(count), first, ends, torch.arange(len(sizes)), *known)


def random_batch(
    seed, rule=Rule.MATCH, full_drafts=False, vocab=300, dtype=torch.float32, filters=True
):
    """Ragged, with greedy and sampled requests, and drafts that are good, bad or missing."""
    torch.manual_seed(seed)
    requests, width = int(torch.randint(1, 5, ())), 4
    slots = torch.randperm(requests + 2)[:requests]
    sizes = torch.randint(1, width + 1, (requests,))
    sizes[0] = width
    ends = sizes.cumsum(0).int()
    first = (ends - sizes).int()
    logits = (4 * torch.randn(int(ends[-1]), vocab)).to(dtype)
    steps = torch.cat([torch.arange(size) for size in sizes])

    def pick(*choices):
        return torch.tensor(choices)[torch.randint(len(choices), (requests + 2,))]

    sampling = settings(requests + 2, vocab, rule=rule)
    sampling = replace(sampling, temperature=pick(0.0, 0.6, 1.0, 1.0, 1.5))
    if filters:
        sampling = replace(
            sampling,
            top_k=pick(vocab, vocab, 1, min(5, vocab), max(vocab // 3, 1)).int(),
            top_p=pick(1.0, 1.0, 0.9, 0.4),
            min_p=pick(0.0, 0.0, 0.05),
            seeded=pick(False, False, False, True),
        )
    guesses = logits.float() + torch.randn(logits.shape)
    inputs = guesses.argmax(dim=-1).roll(1).int()
    inputs[(torch.rand(len(inputs)) < 0.1) & (steps > 0)] = -1
    if full_drafts:
        draft_logits = torch.zeros(requests + 2, width, vocab)
        draft_logits[slots.repeat_interleave(sizes), steps] = guesses
        sampling = replace(sampling, draft_logits=draft_logits[:, :-1].contiguous().to(dtype))
        if seed % 3 == 0:  # a pattern of its own, which leaves the random draws as they are
            scales = torch.tensor([0.3, 2.0]).repeat(requests + 1)[: requests + 2]
            sampling = replace(sampling, draft_temperature=scales * sampling.temperature)
    positions = torch.randint(2000, (requests,)).repeat_interleave(sizes) + steps
    on_host = sizes.numpy() if seed % 2 else None
    return Rows(logits, inputs, positions, first, ends, slots, width, on_host), sampling


def delivered(verdict):
    tokens, counts = verdict[0].tolist(), verdict[1].tolist()
    return [row[:count] for row, count in zip(tokens, counts, strict=True)]
