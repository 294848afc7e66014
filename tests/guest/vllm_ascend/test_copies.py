"""Predicted outputs and `with_lookup` on vllm-ascend's own runner, in graphs and asynchronously."""

import json
from dataclasses import dataclass
from difflib import SequenceMatcher

import pytest
import torch

from tests.support import copies, inside, vendor_engine
from tests.support.checkpoints import smol
from tests.support.copies import edited, replies
from tests.support.engines import Engine, EngineError
from tests.support.servers import serving
from tests.support.vendor_engine import checkpoints, on_vllm_ascend
from vllm_ascend_spec.speculation.protocol import Source

slow = pytest.mark.slow
K, COUNT, STRANGER = 3, 33, 400
# The second crosses a block while it decodes, and the third is prefilled in chunks.
PROMPTS = [
    torch.randint(4, 512, (size,), generator=torch.Generator().manual_seed(size)).tolist()
    for size in (20, 115, 140)
]
LOOKUP = {"with_lookup": True, "suffix_decoding_corpus_tokens": 1024}
IN_CI = ("deepseek", "qwen3.5")


@dataclass
class Family:
    name: str
    engine: Engine
    alone: copies.Run  # what vllm-ascend answers without us


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=[] if name in IN_CI else slow) for name in checkpoints.FAMILIES
    ],
)
def family(request):
    model, spec = checkpoints.target(request.param), checkpoints.spec(request.param)
    options = {"enable_prefix_caching": True}
    with on_vllm_ascend(model, spec, alone=True, **options) as engine:
        alone = engine.generate(PROMPTS, max_tokens=COUNT, ignore_eos=True)
    with on_vllm_ascend(model, spec | LOOKUP, **options) as engine:
        yield Family(request.param, engine, alone)


def test_right_edited_and_wrong_predictions_under_lengths_that_rise_and_fall(family):
    right = family.alone.tokens
    family.engine.run(inside.dictate_steps, [3, 1, 3, 0, 2, 0, 0, 1, 3])
    predictions = [right[0], edited(right[1], STRANGER), right[2][:1] + right[0][::-1]]
    outcome = replies(family.engine, PROMPTS, COUNT, predictions)
    assert outcome.tokens == right
    counts = [output.outputs[0].spec_decode_metrics for output in outcome.run.outputs]
    accepted = [each.accepted_prediction_tokens for each in counts]
    rejected = [each.rejected_prediction_tokens for each in counts]
    assert min(accepted[:2]) > COUNT // 3 > accepted[2] and rejected[0] == 0 < min(rejected[1:])
    assert sum(accepted) == outcome.accepted(Source.PREDICTION)
    assert outcome.accepted(Source.METHOD) > 0  # The head drafts where a prediction is lost.


def test_a_right_prediction_fills_the_steps(family):
    family.engine.run(inside.dictate_steps, [K])
    outcome = replies(family.engine, PROMPTS[:2], COUNT, family.alone.tokens[:2])
    assert outcome.tokens == family.alone.tokens[:2]
    assert outcome.tokens_a_step >= 0.9 * (K + 1) > family.alone.tokens_a_step


def test_a_lookup_drafts_an_earlier_reply_but_only_under_its_salt(family):
    family.engine.run(inside.dictate_steps, [15])
    first, again, other = (replies(family.engine, PROMPTS[:1], COUNT, salt=salt) for salt in "aab")
    assert first.tokens == again.tokens == other.tokens == family.alone.tokens[:1]
    assert other.report["steps"] == first.report["steps"] > again.report["steps"]
    assert again.accepted(Source.LOOKUP) > COUNT // 2 > first.accepted(Source.LOOKUP)
    # A recurrent state has a copy for each row, so there a lookup is as long as the head.
    longest = sum(map(bool, again.run.accepted_by_position))
    assert longest == (K if family.name == "qwen3.5" else 15)


def test_a_prediction_outlives_preemption(family):
    family.engine.run(inside.dictate_steps, [3, 2, 3, 0, 1])
    prompts, right = [PROMPTS[1]] * 2, [family.alone.tokens[1]] * 2
    blocks = family.engine.run(blocks_for_all_but_one, prompts)
    outcome = replies(family.engine, prompts, COUNT, right, blocks=blocks)
    assert outcome.tokens == right and outcome.run.counters["num_preemptions"] > 0
    assert outcome.accepted(Source.PREDICTION) == outcome.drafted(Source.PREDICTION) > COUNT


def blocks_for_all_but_one(llm, prompts):
    """Returns one block less than the replies need, by generating them."""
    inside.forget_prefixes(llm)
    pool, engine = inside.scheduler(llm).kv_cache_manager.block_pool, llm.llm_engine
    free = least = pool.get_num_free_blocks()
    params = inside.SamplingParams(temperature=0, max_tokens=COUNT, ignore_eos=True)
    for index, prompt in enumerate(prompts):
        engine.add_request(str(index), {"prompt_token_ids": prompt}, params)
    while engine.has_unfinished_requests():
        engine.step()
        least = min(least, pool.get_num_free_blocks())
    return free - least - 1


def test_a_prediction_drafts_after_a_prefix_hit(family):
    family.engine.run(inside.dictate_steps, [3, 1, 2])
    replies(family.engine, PROMPTS[2:], 1)
    outcome = replies(family.engine, PROMPTS[2:], COUNT, family.alone.tokens[2:])
    assert outcome.tokens == family.alone.tokens[2:]
    assert outcome.run.outputs[0].num_cached_tokens == 128
    assert outcome.accepted(Source.PREDICTION) == outcome.drafted(Source.PREDICTION) > COUNT // 2
