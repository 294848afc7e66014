"""Sample inputs for verification, and the start-up probe of Triton.

Triton is trusted only after it has compiled the verification kernels and got a known result from
them on this device.
"""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from vllm.triton_utils import HAS_TRITON

from vllm_ascend_spec.ascend.ops.verify import Rows, Rule, Sampling

_VOCAB = 4096
_LONGEST_CAUSE = 400  # characters kept from the end of an error's text


def mixed_batch(rule: Rule, where: torch.device) -> tuple[Rows, Sampling]:
    """Returns one greedy and three sampled requests whose drafter is close to the target.

    The values are the same on any device.
    """
    torch.manual_seed(0)
    requests, width, vocab = 4, 4, 49_152
    draft_logits = 4 * torch.randn(requests, width, vocab)
    logits = (draft_logits + 0.5 * torch.randn(draft_logits.shape)).flatten(0, 1).bfloat16()
    first_rows = torch.arange(requests).int() * width
    positions = torch.arange(len(logits))
    inputs = draft_logits.argmax(dim=-1).flatten().roll(1).int()
    rows = (logits, inputs, positions, first_rows, first_rows + width, positions[:requests])
    settings = {
        "temperature": torch.tensor([0, 1, 0.7, 0.5]),
        "top_k": torch.tensor([vocab, vocab, 50, vocab]).int(),
        "top_p": torch.tensor([1, 1, 0.9, 1]),
        "min_p": torch.tensor([0, 0, 0, 0.05]),
        "seeds": torch.randint(2**62, (requests,)),
        "seeded": torch.zeros(requests).bool(),
        "draft_logits": draft_logits[:, :-1].contiguous().bfloat16(),
    }
    on_device: Any = {name: tensor.to(where) for name, tensor in settings.items()}
    return Rows._make([*(t.to(where) for t in rows), width, None]), Sampling(**on_device, rule=rule)


def triton_ascend_is_installed() -> bool:
    spec = find_spec("triton")
    return bool(spec and spec.origin and (Path(spec.origin).parent / "backends/ascend").is_dir())


def _verified_tokens(where: torch.device, dtype: torch.dtype) -> list[list[int]]:
    """Verifies a greedy request whose draft token is right, and a sampled one's that is wrong."""
    from vllm_ascend_spec.ascend.ops.verify import ascend_body  # importing it needs Triton

    def on_device(values: list[float], kind: torch.dtype) -> torch.Tensor:
        return torch.tensor(values, dtype=kind).to(where)

    logits = torch.nn.functional.one_hot(torch.tensor([7, 3000, 9, 5]), _VOCAB)
    inputs = on_device([0, 7, 0, 8], torch.int32)
    starts = on_device([0, 2, 4], torch.int32)
    indices = on_device([0, 1, 2, 3], torch.int64)
    rows = Rows(
        logits=logits.to(where, dtype),
        inputs=inputs,
        positions=indices,
        first_rows=starts[:2],
        end_rows=starts[1:],
        slots=indices[:2],
        width=2,
    )
    sampling = Sampling(
        temperature=on_device([0, 1], torch.float32),
        top_k=on_device([_VOCAB, 1], torch.int32),
        top_p=on_device([1, 1], torch.float32),
        min_p=on_device([0, 0], torch.float32),
        seeds=indices[:2],
        seeded=on_device([False, False], torch.bool),
    )
    return ascend_body.verify(rows, sampling).tokens.tolist()


def triton_problem(where: torch.device, dtype: torch.dtype) -> str | None:
    """Returns why Triton cannot be used, as a clause for a message, or None if it works."""
    if where.type != "cpu" and not triton_ascend_is_installed():
        return "Triton-Ascend is not installed"
    if not HAS_TRITON:
        return "vLLM finds no working Triton (is CANN's set_env.sh sourced, for its compiler?)"
    try:
        tokens = _verified_tokens(where, dtype)
    except Exception as error:  # the compiler, launcher build and driver raise different types
        cause = " ".join(str(error).split())[-_LONGEST_CAUSE:]
        return f"Triton could not compile and run a trial kernel ({type(error).__name__}: {cause})"
    expected = [[7, 3000], [9, -1]]
    return None if tokens == expected else f"Triton's trial kernel gave {tokens}, not {expected}"
