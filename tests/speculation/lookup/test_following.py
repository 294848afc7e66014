"""A prediction's drafts follow the reply, whatever has been changed in it."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from vllm_ascend_spec.speculation.lookup.predicted_tokens import PREDICTION_TILE
from vllm_ascend_spec.speculation.lookup.prediction import PredictionSource

K, LENGTH, PROMPT = 15, 4096, [7, 8, 9]
TEXT = random.Random(0).sample(range(100, 10_000), 3000)
OTHER = list(range(20_000, 21_000))


def worker(slots=2, length=LENGTH):
    tokens, total = torch.zeros(slots, length).int(), torch.zeros(slots).int()
    history = {"all_token_ids": tokens, "total_len": total}
    states = SimpleNamespace(max_num_reqs=slots, max_model_len=length, device=tokens.device)
    states.vocab_size = 2**15
    vars(states).update({name: SimpleNamespace(gpu=values) for name, values in history.items()})
    return PredictionSource(states, K), tokens, total


def decode(prediction, reply, prompt=PROMPT):
    """The drafts kept and wasted in each step, for a target that is set on `reply`."""
    (predictions, tokens, total), done, steps = worker(slots=3), 1, []
    predictions.put(1, np.int32(OTHER + TEXT), 0)  # what an earlier request left
    predictions.put(1, np.int32(prediction), len(prompt))
    predictions.put(0, np.int32(reply * 6)[:LENGTH], 0)  # a neighbour's, whose reply has not begun
    while done < len(reply):
        total[1] = len(prompt) + done
        tokens[1, : total[1]] = torch.tensor(prompt + reply[:done])
        predictions.follow(predictions.select([1, 0]) + done % 3)  # a graph has tiles to spare
        neighbours, drafts, nobodys = predictions.drafts.tolist()
        assert neighbours == nobodys == [-1] * K
        drafts = [token for token in drafts if token >= 0]
        kept = next((n for n in range(K) if drafts[n : n + 1] != reply[done + n :][:1]), K)
        kept = min(kept, len(drafts))
        steps.append((kept, len(drafts) - kept))
        done += kept + 1
    return steps


def test_a_right_prediction_drafts_from_the_first_step_to_its_end():
    assert decode(TEXT[:40], TEXT[:40]) == [(15, 0), (15, 0), (7, 0)]


EDITS = {  # the prediction's middle, the reply's, and the steps that the change may cost
    "a token replaced": (OTHER[:1], OTHER[1:2], 0),
    "a token deleted": (OTHER[:1], [], 0),
    "a token inserted": ([], OTHER[:1], 1),
    "two for three": (OTHER[:2], OTHER[2:5], 3),
    "a line deleted": (OTHER[:12], [], 2),
    "a chapter deleted": (TEXT[1000:3000], [], 3),
    "a paragraph inserted": ([], OTHER[:100], 102),
}


@pytest.mark.parametrize(("old", "new", "price"), EDITS.values(), ids=EDITS)
def test_an_edit_costs_few_steps_beyond_its_new_tokens(old, new, price):
    head, tail = TEXT[:20], TEXT[20:52]  # two steps each
    assert len(decode(head + old + tail, head + new + tail)) <= 4 + price


def test_the_reply_may_start_with_a_preamble_or_go_back():
    steps = decode(TEXT[:300], OTHER[:9] + TEXT[:300] + TEXT[100:200])
    assert sum(kept for kept, _ in steps) >= 400 * 15 // 16 - 8


def test_among_lines_that_start_alike_it_keeps_its_place():
    lines = [token for end in TEXT[:20] for token in (*OTHER[:11], end)]
    assert not any(wasted for _, wasted in decode(lines, lines))


def test_a_prompt_that_ends_as_the_prediction_does_is_no_part_of_the_reply():
    assert decode(TEXT[:40], TEXT[:20], prompt=TEXT[20:30])[0] == (15, 0)


def test_a_wholly_wrong_prediction_wastes_one_step():
    assert [step for step in decode(TEXT[:200], OTHER[:50]) if any(step)] == [(0, 15)]


@settings(max_examples=10)
@given(st.randoms(use_true_random=False), st.integers(20, 2000))
def test_with_one_token_in_twenty_changed_most_are_drafted(chance, vocabulary):
    reply = random.Random(vocabulary).choices(range(vocabulary), k=200)
    prediction = list(reply)
    for place in range(190, 0, -20):
        prediction[place : place + chance.randint(0, 2)] = OTHER[: chance.randint(0, 2)]
    assert len(decode(prediction, reply)) <= 50


@pytest.mark.parametrize("offset", range(-8, 9, 2))
def test_an_edit_at_the_edge_of_a_tile_costs_what_it_does_elsewhere(offset):
    def steps(place):
        start, reply = TEXT[:20], TEXT[place - 20 : place] + TEXT[place + 12 : place + 60]
        return decode(TEXT, start + reply)

    assert steps(PREDICTION_TILE + offset) == steps(PREDICTION_TILE + 300)


class Elements(TorchDispatchMode):
    """Counts those that operators write."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            self.count += sum(each.numel() for each in torch.utils._pytree.tree_leaves(result))
        return result


def test_a_request_pays_only_for_its_own_prediction():
    def work(lengths):
        predictions, _, _ = worker(slots=64, length=32_768)
        for slot, length in enumerate(lengths):
            predictions.put(slot, np.ones(length, np.int32), 0)
        tiles = predictions.select(range(len(lengths)))
        with Elements() as elements:
            predictions.follow(tiles)
        return elements.count

    longest, short = work([32_768]), work([100] * 63)
    assert work([32_768] + [0] * 63) == longest > 10 * work([100])
    assert work([32_768] + [100] * 63) < longest + short
