"""Sample inputs that cover every case of a recurrent layer's kernels.

Each function seeds torch's global generator, and gives the same values on any device.
"""

from itertools import accumulate

import torch
from torch import Tensor

from vllm_ascend_spec.ascend.attention.recurrent.delta_rule import Batch
from vllm_ascend_spec.ascend.attention.recurrent.gating import GateWeights
from vllm_ascend_spec.ascend.attention.recurrent.sizes import StateSizes
from vllm_ascend_spec.ascend.attention.recurrent.state import LayerState, RecurrentStep

SMALL = StateSizes(key_heads=1, heads=2, key_size=128, value_size=128, taps=4, max_k=3)


def random_rows(count: int, groups: int, heads: int, key_size: int, value_size: int) -> Tensor:
    """Returns `count` rows for `groups` key heads and `heads` value heads."""
    queries_and_keys = torch.nn.functional.normalize(
        torch.randn(count, 2 * groups, key_size) + 0.5, dim=2
    )
    # The decays range from almost 0 to far below the -1 that npu_chunk_gated_delta_rule allows.
    decays = -torch.exp(3 * torch.randn(count, heads) - 3)
    parts = (queries_and_keys.flatten(1), torch.randn(count, heads * value_size), decays)
    return torch.cat([*parts, torch.rand(count, heads)], dim=1)


def mixed_step(where: torch.device, sizes: StateSizes, prompt_len: int = 70) -> RecurrentStep:
    """Returns a step of four requests, and then one of padding. Their slots are 1 to 4."""
    k = sizes.max_k
    # Each request has its slot, its rows, and the tokens in its stored state and in its ring alone.
    requests = [
        (3, k + 1, 11, k),  # new draft tokens after accepted ones
        (1, 1, 1, min(k, 1)),  # a row of plain decoding, too early for a whole convolution
        (2, prompt_len, 0, 0),  # the first chunk of a prompt
        (4, k + 2, 2, min(k, 1)),  # a later chunk of a prompt
        (1, 1, 0, 0),
    ]
    slots, rows, settled, pending = torch.tensor(requests).int().T
    starts = list(accumulate(rows.tolist(), initial=0))
    kv_slots = torch.arange(starts[-1])
    kv_slots[-1] = -1
    by_slot = torch.zeros(5).int().index_copy_(0, slots[:4].long(), settled[:4])
    return RecurrentStep(
        sizes=sizes,
        settled=by_slot.to(where),
        request_indices=(slots - 1).long().to(where),
        starts=torch.tensor(starts).int().to(where),
        ends=(settled + pending + rows).to(where),
        kv_slots=kv_slots.to(where),
        most_rows=rows.tolist(),
    )


def delta_rule_inputs(
    where: torch.device, sizes: StateSizes = SMALL, prompt_len: int = 70
) -> tuple[Tensor, Tensor, Tensor, Batch]:
    """Returns the arguments of `delta_rule`."""
    torch.manual_seed(0)
    step = mixed_step(where, sizes, prompt_len)
    shape = sizes.key_heads, sizes.heads, sizes.key_size, sizes.value_size
    rows, recent = random_rows(len(step.kv_slots), *shape), random_rows(5 * sizes.ring, *shape)
    states = torch.randn(5, *shape[1:])
    states[2] = torch.nan  # the slot's previous request may have left anything
    return rows.to(where), recent.view(5, sizes.ring, -1).to(where), states.to(where), step.batch


def convolution_inputs(
    where: torch.device, sizes: StateSizes, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor, GateWeights, LayerState, RecurrentStep]:
    """Returns the arguments of `prepare_rows`, as views of wider tensors where a layer's are."""
    torch.manual_seed(0)
    step = mixed_step(where, sizes)
    tokens, heads = len(step.kv_slots), sizes.heads
    projected = torch.randn(tokens, sizes.channels + heads * sizes.value_size).to(where, dtype)
    strength, decay = (6 * torch.randn(tokens, 2 * heads)).to(where, dtype).chunk(2, dim=1)
    weights = GateWeights(
        taps=torch.randn(sizes.taps, sizes.channels).to(where),
        decay_rate=-(16 * torch.rand(heads)).to(where),
        decay_bias=torch.randn(heads).to(where),
        l2_weight=torch.full((sizes.key_size,), sizes.key_size**-0.5).to(where),
        max_strength=1.0,
    )
    with where:
        memory = LayerState(sizes, 5, dtype)
    memory.inputs.copy_(torch.randn(memory.inputs.shape))
    return projected[:, : sizes.channels], strength, decay, weights, memory, step


def output_gate_inputs(
    where: torch.device, sizes: StateSizes, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor, float]:
    """Returns the arguments of `gate_output`."""
    torch.manual_seed(0)
    shape = (5, sizes.heads, sizes.value_size)
    output = torch.randn(shape) / 64
    output[-1] = 0  # a row of padding
    projected = torch.randn(5, sizes.channels + output[0].numel()).to(where, dtype)
    gate = projected[:, sizes.channels :].unflatten(1, shape[1:])
    return output.to(where), gate, (1 + torch.rand(sizes.value_size)).to(where, dtype), 1e-6
