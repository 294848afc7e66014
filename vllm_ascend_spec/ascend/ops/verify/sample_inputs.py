"""Sample inputs for verification."""

from typing import Any

import torch

from vllm_ascend_spec.ascend.ops.verify import Rows, Rule, Sampling


def mixed_batch(
    rule: Rule,
    where: torch.device,
    vocab: int = 49_152,
    dtype: torch.dtype = torch.bfloat16,
    draft_dtype: torch.dtype | None = torch.bfloat16,  # None if the drafter gives no logits
) -> tuple[Rows, Sampling]:
    """Returns one greedy and three sampled requests whose drafter is close to the target.

    It seeds torch's global generator, and gives the same values on any device.
    """
    torch.manual_seed(0)
    requests, width = 4, 4
    draft_logits = 4 * torch.randn(requests, width, vocab)
    logits = (draft_logits + 0.5 * torch.randn(draft_logits.shape)).flatten(0, 1).to(dtype)
    first_rows = torch.arange(requests).int() * width
    positions = torch.arange(len(logits))
    inputs = draft_logits.argmax(dim=-1).flatten().roll(1).int()
    rows = (logits, inputs, positions, first_rows, first_rows + width, positions[:requests])
    settings = {
        "temperature": torch.tensor([0, 1, 0.7, 0.5]),
        "top_k": torch.tensor([vocab, vocab, min(50, vocab), vocab]).int(),
        "top_p": torch.tensor([1, 1, 0.9, 1]),
        "min_p": torch.tensor([0, 0, 0, 0.05]),
        "seeds": torch.randint(2**62, (requests,)),
        "seeded": torch.zeros(requests).bool(),
    }
    if draft_dtype is not None:
        settings["draft_logits"] = draft_logits[:, :-1].contiguous().to(draft_dtype)
    on_device: Any = {name: tensor.to(where) for name, tensor in settings.items()}
    return Rows._make([*(t.to(where) for t in rows), width, None]), Sampling(**on_device, rule=rule)
