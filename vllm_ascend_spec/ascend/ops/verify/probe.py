"""Trials of verification. Triton is trusted only after it has compiled and run one here."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from vllm.triton_utils import HAS_TRITON

from vllm_ascend_spec.ascend.ops.verify import Rows, Rule, Sampling

_VOCAB = 4096
_LONGEST_CAUSE = 400


def mixed_batch(rule: Rule, where: torch.device) -> tuple[Rows, Sampling]:
    """A greedy request and three sampled ones, with good drafts. The same on any device."""
    torch.manual_seed(0)
    requests, width, vocab = 4, 4, 49_152
    guesses = 4 * torch.randn(requests, width, vocab)
    logits = (guesses + 0.5 * torch.randn(guesses.shape)).flatten(0, 1).bfloat16()
    first, places = torch.arange(requests).int() * width, torch.arange(len(logits))
    inputs = guesses.argmax(dim=-1).flatten().roll(1).int()
    rows = (logits, inputs, places, first, first + width, places[:requests])
    settings = {
        "temperature": torch.tensor([0, 1, 0.7, 0.5]),
        "top_k": torch.tensor([vocab, vocab, 50, vocab]).int(),
        "top_p": torch.tensor([1, 1, 0.9, 1]),
        "min_p": torch.tensor([0, 0, 0, 0.05]),
        "seeds": torch.randint(2**62, (requests,)),
        "seeded": torch.zeros(requests).bool(),
        "draft_logits": guesses[:, :-1].contiguous().bfloat16(),
    }
    there: Any = {name: tensor.to(where) for name, tensor in settings.items()}
    return Rows._make([*(t.to(where) for t in rows), width, None]), Sampling(**there, rule=rule)


def triton_ascend_is_installed() -> bool:
    spec = find_spec("triton")
    return bool(spec and spec.origin and (Path(spec.origin).parent / "backends/ascend").is_dir())


def _verified_tokens(where: torch.device, dtype: torch.dtype) -> list[list[int]]:
    """A greedy request whose draft is right, and a sampled one whose draft is not."""
    from vllm_ascend_spec.ascend.ops.verify import ascend_body  # importing it needs Triton

    def on_device(values: list[float], kind: torch.dtype) -> torch.Tensor:
        return torch.tensor(values, dtype=kind).to(where)

    logits = torch.nn.functional.one_hot(torch.tensor([7, 3000, 9, 5]), _VOCAB)
    inputs, starts = on_device([0, 7, 0, 8], torch.int32), on_device([0, 2, 4], torch.int32)
    places = on_device([0, 1, 2, 3], torch.int64)
    rows = Rows(logits.to(where, dtype), inputs, places, starts[:2], starts[1:], places[:2], 2)
    sampling = Sampling(
        temperature=on_device([0, 1], torch.float32),
        top_k=on_device([_VOCAB, 1], torch.int32),
        top_p=on_device([1, 1], torch.float32),
        min_p=on_device([0, 0], torch.float32),
        seeds=places[:2],
        seeded=on_device([False, False], torch.bool),
    )
    return ascend_body.verify(rows, sampling).tokens.tolist()


def triton_problem(where: torch.device, dtype: torch.dtype) -> str | None:
    """Why Triton cannot serve, as a clause."""
    if where.type != "cpu" and not triton_ascend_is_installed():
        return "Triton-Ascend is not installed"
    if not HAS_TRITON:
        return "vLLM finds no working Triton (is CANN's set_env.sh sourced, for its compiler?)"
    try:
        tokens = _verified_tokens(where, dtype)
    except Exception as error:  # a compiler, a launcher's build or the driver: each has its own
        cause = " ".join(str(error).split())[-_LONGEST_CAUSE:]
        return f"Triton could not compile and run a trial kernel ({type(error).__name__}: {cause})"
    right = [[7, 3000], [9, -1]]
    return None if tokens == right else f"Triton's trial kernel gave {tokens}, not {right}"
