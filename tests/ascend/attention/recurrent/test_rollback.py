"""After any rejection, a recurrent layer continues as if it had seen only the accepted tokens."""

import random
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.qwen3_next import modeling_qwen3_next as theirs

from vllm_ascend_spec.ascend.attention.recurrent.delta_rule import (
    Batch,
    Span,
    delta_rule,
    torch_body,
)
from vllm_ascend_spec.ascend.attention.recurrent.sample_inputs import delta_rule_inputs, random_rows
from vllm_ascend_spec.ascend.attention.recurrent.sizes import StateSizes
from vllm_ascend_spec.ascend.attention.recurrent.state import LayerState, RecurrentStep
from vllm_ascend_spec.ascend.ops import choice
from vllm_ascend_spec.ascend.ops.choice import Kernels

SLOTS = 3


def reference(sizes, rows):
    """Returns the outputs and the final state of transformers' token-by-token delta rule."""
    keys, heads = sizes.key_heads * sizes.key_size, sizes.heads
    query, key, value, decay, strength = rows[None].split(
        [keys, keys, heads * sizes.value_size, heads, heads], dim=2
    )
    query, key = (
        x.unflatten(2, (-1, sizes.key_size)).repeat_interleave(heads // sizes.key_heads, dim=2)
        for x in (query * sizes.key_size**0.5, key)  # transformers scales the queries itself
    )
    given = {"g": decay, "beta": strength, "initial_state": None, "output_final_state": True}
    value = value.unflatten(2, (heads, -1))
    outputs, state = theirs.torch_recurrent_gated_delta_rule(query, key, value, **given)
    return outputs[0], state[0]


class Layer:
    """Drives a `LayerMemory` as the runner does, in memory that starts out as NaN."""

    def __init__(self, max_k):
        self.sizes = StateSizes(1, 2, 32, 32, 4, max_k)
        self.memory = LayerState(self.sizes, SLOTS + 1, torch.float32)
        for tensor in vars(self.memory).values():
            tensor.fill_(torch.nan)
        self.settled = torch.zeros(SLOTS + 1, dtype=torch.int32)
        self.taps = torch.randn(4, self.sizes.channels)

    def step(self, work, padding=0):
        """Runs one step, and returns each request's convolution and delta rule output.

        `work` has a (vLLM's index, position, rows) for each request. `padding` is the number of
        padding requests to add, as a graph would.
        """
        slots, positions, rows = zip(*work, *[(0, 0, work[0][2][:1])] * padding, strict=True)
        counts = torch.tensor([len(each) for each in rows], dtype=torch.int32)
        starts = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
        rows = torch.cat([*rows, *rows[:padding]])  # a graph also has rows that no request owns
        kv_slots = torch.arange(len(rows)).where(torch.arange(len(rows)) < starts[len(work)], -1)
        most = [max(n, self.sizes.max_k + 1) if padding else n for n in counts.tolist()]
        ends = torch.tensor(positions).int() + counts
        step = RecurrentStep(
            sizes=self.sizes,
            settled=self.settled,
            request_indices=torch.tensor(slots),
            starts=starts,
            ends=ends,
            kv_slots=kv_slots,
            most_rows=most,
        )
        mixed = self.memory.convolve(rows[:, : self.sizes.channels], self.taps, step)
        output = self.memory.advance(rows, step)
        assert mixed.isfinite().all() and output.isfinite().all()
        places = map(slice, starts[: len(work)], starts[1:])
        return [(mixed[own], output[own]) for own in places]

    def convolved(self, rows):
        """Returns torch's own causal convolution of a whole sequence."""
        x = rows[:, : self.sizes.channels].T
        taps = self.taps.T[:, None]
        return torch.nn.functional.conv1d(x, taps, padding=3, groups=len(x))[:, : len(rows)].T


def decode_at_random(seed, max_k, steps, longest_chunk=150, miscount=0):
    """Runs random prompt chunks, draft tokens and rejections, and compares with the references.

    A nonzero `miscount` tells the layer of that many more accepted tokens than there were.
    """
    chance = random.Random(seed)
    torch.manual_seed(seed)
    layer = Layer(max_k)
    kept = {slot: random_rows(0, 1, 2, 32, 32) for slot in range(SLOTS)}
    position_errors = dict.fromkeys(kept, 0)
    for _ in range(steps):
        work, accepted = [], []
        for slot in chance.sample(range(SLOTS), chance.randint(1, SLOTS)):
            if chance.random() < 0.1:  # a new owner, or a preemption
                kept[slot], position_errors[slot] = kept[slot][:0], 0
            count = 1 + chance.choice([0, max_k, chance.randint(0, max_k)])
            accepted.append(chance.choice([1, count, chance.randint(1, count)]))
            if chance.random() < (0.1 if len(kept[slot]) else 0.8):  # a chunk of a prompt
                count = accepted[-1] = chance.randint(1, longest_chunk)
            rows = random_rows(count, 1, 2, 32, 32)
            work.append((slot, len(kept[slot]) + position_errors[slot], rows))
            position_errors[slot] += miscount * (1 <= accepted[-1] + miscount <= count <= max_k + 1)
        found = layer.step(work, padding=chance.randint(0, 1) * min(2, len(work)))
        for (slot, _, rows), count, (mixed, output) in zip(work, accepted, found, strict=True):
            seen = torch.cat([kept[slot], rows])
            own = slice(len(kept[slot]), None)
            close = {"rtol": 1e-4, "atol": 1e-5}
            torch.testing.assert_close(output, reference(layer.sizes, seen)[0][own], **close)
            torch.testing.assert_close(mixed, layer.convolved(seen)[own], **close)
            kept[slot] = seen[: own.start + count]
            # The stored state has every accepted token but this step's draft tokens.
            settled = own.start + (len(rows) if len(rows) > max_k + 1 else 1)
            wanted = reference(layer.sizes, kept[slot][:settled])[1]
            torch.testing.assert_close(layer.memory.states[slot + 1], wanted, **close)


@pytest.fixture(params=[Kernels.TORCH, Kernels.CPP])
def body(request, monkeypatch):
    monkeypatch.setattr(choice, "current", lambda: request.param)


@settings(max_examples=8)
@given(st.integers(0, 999), st.sampled_from([0, 1, 4, 15]))
def test_after_each_step_the_state_is_plain_decodings(body, seed, max_k):
    decode_at_random(seed, max_k, steps=12, longest_chunk=80)


def test_after_each_step_the_state_is_plain_decodings_in_triton(monkeypatch):
    monkeypatch.setattr(choice, "current", lambda: Kernels.TRITON)
    decode_at_random(0, max_k=4, steps=8, longest_chunk=140)


@pytest.mark.parametrize("miscount", [-1, 1])
def test_a_rollback_that_is_off_by_one_is_found(body, miscount):
    with pytest.raises(AssertionError, match="not close"):
        decode_at_random(1, max_k=4, steps=30, longest_chunk=9, miscount=miscount)


def test_a_ring_that_is_one_row_short_is_found(body, monkeypatch):
    monkeypatch.setattr(StateSizes, "ring", property(lambda sizes: sizes.max_k + 2))
    with pytest.raises(AssertionError, match="not close"):
        decode_at_random(1, max_k=4, steps=30, longest_chunk=9)


@pytest.mark.parametrize("same_keys", [False, True])
def test_a_long_prompt_stays_exact_even_if_its_keys_are_all_alike(body, same_keys):
    torch.manual_seed(0)
    layer = Layer(3)
    rows = random_rows(1100, 1, 2, 32, 32)
    if same_keys:
        rows[:, 32:64] = rows[0, 32:64].clone()
        rows[:, -4:] = torch.tensor([0, -1e-3, 1, 1])  # almost no decay, and full strength
    ((_, output),) = layer.step([(0, 0, rows)])
    torch.testing.assert_close(output, reference(layer.sizes, rows)[0], rtol=1e-4, atol=1e-5)


def test_the_torch_fallback_serves_more_requests_than_it_takes_at_once():
    torch.manual_seed(0)
    sizes = StateSizes(1, 2, 32, 32, 4, 1)
    rows = random_rows(80, 1, 2, 32, 32)
    spans = torch.tensor([[n, 2 * n, 2, 1, 0, 0] for n in range(40)]).int()
    memory = LayerState(sizes, 41, torch.float32)
    batch = Batch(spans, [2] * 40, 1)
    output = torch_body.delta_rule(rows, memory.recent, memory.states, batch)
    torch.testing.assert_close(output, torch.cat([reference(sizes, r)[0] for r in rows.split(2)]))


def test_in_cpp_a_row_gets_the_same_bits_whatever_its_step(instruction_set, monkeypatch):
    monkeypatch.setattr(choice, "current", lambda: Kernels.CPP)
    rows, recent, states, batch = delta_rule_inputs(torch.device("cpu"))
    together = delta_rule(rows, recent, states.clone(), batch)[:4]
    span = batch.spans[:1].clone()
    for row in range(4):
        span[0, Span.START], span[0, Span.SIZE] = row, 1
        alone = delta_rule(rows, recent, states, replace(batch, spans=span))
        span[0, Span.PENDING] = 0
        assert torch.equal(alone[row], together[row])
    wanted = torch_body.delta_rule(*delta_rule_inputs(torch.device("cpu")))[:4]
    torch.testing.assert_close(together, wanted)
