"""Drafts from a request's grammar, in engines on our own device and on vllm-ascend."""

import json
import math
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from vllm.sampling_params import StructuredOutputsParams

from benchmarks.structured_work import SCHEMAS, TOOL_CALLS, one_of, record
from tests.support import inside, steps
from tests.support.checkpoints import smol, tiny
from tests.support.copies import Outcome
from tests.support.engines import Engine, Run
from tests.support.references import tokenizer
from tests.support.vendor_engine import checkpoints, on_vllm_ascend
from vllm_ascend_spec.speculation.grammar.library import MAX_GRAMMAR_CHARACTERS
from vllm_ascend_spec.speculation.lookup.grammar import yields_to
from vllm_ascend_spec.speculation.tuner.sources import Source

slow = pytest.mark.slow
FIXED = {"adaptive_length": False}
NGRAM = {"method": "ngram", "num_speculative_tokens": 7}
COMPACT = {"structured_outputs_config": {"backend": "xgrammar", "disable_any_whitespace": True}}
# The tiny models' tokenizer merges no capitals, so even a random model must spell these as drafted.
LETTERS = {"type": "string", "pattern": "^[@-O]{2}$"}
SCHEMA = record(KQJXZVWY=LETTERS, ZXWVQJKY=record(YWKZQXVJ=one_of("@", "A", "B", "C", "D")))
KEY_TOKENS = 24
CONSTRAINTS = [{"json": SCHEMA}, {"regex": "[@-O]{3}QZXJKVWY[@-O]{4}"}, None, {"json": SCHEMA}]
PROMPTS = [[48 + (n * n + size) % 32 for n in range(size)] for size in (9, 30, 12, 115)]


def params_of(constraints, **shared):
    grammars = [each and StructuredOutputsParams(**each) for each in constraints]
    return [
        {"temperature": 0, "max_tokens": 60 if each else 20, "structured_outputs": each} | shared
        for each in grammars
    ]


def replies(engine, prompts, constraints, blocks=None, **shared):
    params = params_of(constraints, **shared)

    def work(llm):
        if blocks:
            return inside.generate_in_few_blocks(llm, blocks, prompts, params)
        return inside.generate(llm, prompts, params)

    return Outcome(*engine.run(inside.count_reports, work))


def ours(spec, model="small-vocabulary", **options):
    return Engine(tiny(model), spec, **{"max_num_seqs": 4, "async_scheduling": True} | options)


@dataclass
class SetUp:
    engine: Engine
    greedy: Run  # Both are from an engine with no drafts from grammars.
    seeded: Run
    is_guest: bool


SEEDED = {"temperature": 1, "seed": 3}
SET_UPS = [
    pytest.param((None, True), id="ours"),
    pytest.param((None, False), id="ours-synchronous", marks=slow),
    pytest.param(("deepseek", True), id="vllm-ascend", marks=slow),
    pytest.param(("qwen3.5", False), id="vllm-ascend-synchronous", marks=slow),
]


@pytest.fixture(scope="module", params=SET_UPS)
def set_up(request):
    family, is_async = request.param
    options = COMPACT | {"async_scheduling": is_async}
    if family:
        model, spec = checkpoints.target(family), checkpoints.spec(family)
        without = on_vllm_ascend(model, spec, alone=True, **options)
    else:
        without = ours(None, enforce_eager=True, **options)
    with without:
        greedy = without.generate(PROMPTS, params_of(CONSTRAINTS))
        seeded = without.generate(PROMPTS[:1], params_of(CONSTRAINTS[:1], **SEEDED))
    start = partial(on_vllm_ascend, model, spec | FIXED) if family else partial(ours, NGRAM | FIXED)
    with start(**options) as engine:
        yield SetUp(engine, greedy, seeded, is_guest=bool(family))


def test_keys_are_drafted_and_accepted_and_the_replies_stay_the_same(set_up):
    outcome = replies(set_up.engine, PROMPTS, CONSTRAINTS)
    assert outcome.run.endings == set_up.greedy.endings
    assert json.loads(outcome.run.endings[0][1]).keys() == SCHEMA["properties"].keys()
    # A step of k draft tokens leaves every (k + 1)th token to the target.
    assert outcome.accepted(Source.GRAMMAR) >= 2 * KEY_TOKENS
    assert outcome.accepted(Source.GRAMMAR) > 0.7 * outcome.drafted(Source.GRAMMAR)
    assert not outcome.report["unfollowed"]


def test_a_seeded_reply_stays_the_same(set_up):
    outcome = replies(set_up.engine, PROMPTS[:1], CONSTRAINTS[:1], **SEEDED)
    assert outcome.run.endings == set_up.seeded.endings
    # Under a platform's sampler it depends on the drafts, so those stay the platform's.
    accepted = outcome.accepted(Source.GRAMMAR)
    assert accepted == 0 if set_up.is_guest else accepted >= KEY_TOKENS


@slow
def test_drafting_outlives_preemption(set_up):
    prompts, constraints = [PROMPTS[3], PROMPTS[3]], CONSTRAINTS[3:] * 2
    blocks = set_up.engine.run(blocks_of_a_request) * 2 - 1
    outcome = replies(set_up.engine, prompts, constraints, blocks=blocks)
    assert outcome.run.endings == set_up.greedy.endings[3:] * 2
    assert outcome.run.counters["num_preemptions"] > 0
    assert outcome.accepted(Source.GRAMMAR) >= 2 * KEY_TOKENS
    assert not set_up.engine.run(lambda llm: inside.scheduler(llm)._grammars._replies)


def blocks_of_a_request(llm):
    """Returns the most blocks that the last of the prompts takes."""
    inside.forget_prefixes(llm)
    pool = inside.scheduler(llm).kv_cache_manager.block_pool
    free = least = pool.get_num_free_blocks()
    steps.add_request(llm, len(PROMPTS[3]), max_tokens=40)
    while llm.llm_engine.has_unfinished_requests():
        llm.llm_engine.step()
        least = min(least, pool.get_num_free_blocks())
    return free - least


@slow
def test_a_grammar_past_a_limit_is_still_obeyed_and_is_counted(set_up):
    too_long = {"json": SCHEMA | {"description": "x" * MAX_GRAMMAR_CHARACTERS}}
    left_recursive = {"grammar": 'root ::= root "A" | "B"'}
    constraints = [too_long, CONSTRAINTS[1], left_recursive]
    outcome = replies(set_up.engine, PROMPTS[:3], constraints)
    assert outcome.run.endings[:2] == set_up.greedy.endings[:2]
    assert outcome.run.endings[2][1].rstrip("A") == "B"
    assert outcome.report["unfollowed"] == 2 and 0 < outcome.accepted(Source.GRAMMAR) < KEY_TOKENS


def counts_of_steps(llm, requests):
    grammar = StructuredOutputsParams(regex="([@-O]QZXJKVWY)+")
    names = steps.begin(llm, requests, steps.GREEDY | {"structured_outputs": grammar})
    try:
        return steps.counts_of(llm, 10)
    finally:
        steps.end(llm, names)


@slow
def test_a_steady_step_has_no_wait_and_few_launches():
    with ours(NGRAM | FIXED) as engine:
        for requests in (1, 4):
            counts = engine.run(counts_of_steps, requests)
            print([(dict(step.launches), dict(step.waits)) for step in counts[-2:]])
            assert not any(step.waits for step in counts)
            assert min(step.launches.total() for step in counts) <= 20


def add_a_reasoning_parser():
    from vllm.reasoning import ReasoningParserManager
    from vllm.reasoning.basic_parsers import BaseThinkingReasoningParser

    class EndsAtATilde(BaseThinkingReasoningParser):
        start_token, end_token = "^", "~"

    ReasoningParserManager.register_module("tilde", module=EndsAtATilde)


@slow
def test_drafting_begins_where_the_reasoning_ends():
    config = COMPACT["structured_outputs_config"] | {"reasoning_parser": "tilde"}
    options = {"structured_outputs_config": config, "before_start": add_a_reasoning_parser}
    ending = SEEDED | {"logit_bias": {tokenizer().encode("~")[0]: 4}, "max_tokens": 200}
    with ours(NGRAM | FIXED, enforce_eager=True, **options) as engine:
        outcome = replies(engine, PROMPTS[:1], CONSTRAINTS[:1], **ending)
        plain = replies(
            engine, PROMPTS[:1], CONSTRAINTS[:1], **ending, extra_args={"num_speculative_tokens": 0}
        )
    assert outcome.run.endings == plain.run.endings and not plain.run.drafted
    reasoning, _, answer = outcome.run.endings[0][1].partition("~")
    assert reasoning and json.loads(answer).keys() == SCHEMA["properties"].keys()
    assert outcome.accepted(Source.GRAMMAR) >= KEY_TOKENS


@slow
def test_under_another_back_end_a_schema_drafts_and_a_regex_is_counted():
    config = COMPACT["structured_outputs_config"] | {"backend": "guidance"}
    config["disable_additional_properties"] = True  # Only xgrammar forbids them by default.
    with ours(NGRAM | FIXED, enforce_eager=True, structured_outputs_config=config) as engine:
        outcome = replies(engine, PROMPTS[:2], CONSTRAINTS[:2])
        plain = replies(
            engine, PROMPTS[:2], CONSTRAINTS[:2], extra_args={"num_speculative_tokens": 0}
        )
    assert outcome.run.endings == plain.run.endings
    assert outcome.accepted(Source.GRAMMAR) >= KEY_TOKENS and outcome.report["unfollowed"] == 1


@slow
def test_an_exact_prediction_is_not_cut_short_at_each_value(set_up):
    alone = replies(set_up.engine, PROMPTS[:1], CONSTRAINTS[:1])
    prediction = {"prediction": set_up.greedy.tokens[0]}
    both = replies(set_up.engine, PROMPTS[:1], CONSTRAINTS[:1], extra_args=prediction)
    assert both.tokens == alone.tokens
    assert both.accepted(Source.PREDICTION) > 0
    # Beside an MTP layer, the grammar alone may already take the fewest steps that k = 3 allows.
    fewest = math.ceil(both.report["tokens"] / 4) if set_up.is_guest else 0
    assert both.report["steps"] < alone.report["steps"] or both.report["steps"] == fewest


def test_a_grammar_yields_to_a_trusted_draft_that_goes_on_but_never_looks_at_a_drawn_one():
    own = torch.tensor([[1, 2, -1, -1, -1]] * 4 + [[1, 2, 3, 4, -1]])
    other = torch.tensor([[1, 2, 3, 4, 5], [1, 2, -1, -1, -1], [1, 9, 3, 4, 5]])[[0, 1, 2, 0, 0]]
    chance = torch.tensor([[240], [240], [240], [60], [240]])
    assert yields_to(other, chance, own)[:, 0].tolist() == [True, False, False, False, True]
    drawn = yields_to(other, chance, own, torch.ones(5, 1, dtype=torch.bool), 5)
    assert drawn[:, 0].tolist() == [True, True, True, True, False]


@slow
def test_a_real_model_gains_on_a_schema_and_on_a_tool_call():
    work = [SCHEMAS[1], TOOL_CALLS[1]]
    prompts, constraints = zip(*work, strict=True)
    options = {"short_cuts": True, "async_scheduling": True, "max_num_seqs": 2}
    with Engine(smol("135M"), enforce_eager=True, **options) as engine:
        plain = engine.generate(prompts, params_of(constraints))
    with Engine(smol("135M"), NGRAM | FIXED, **options) as engine:
        outcome = replies(engine, prompts, constraints)
    print(outcome.report, outcome.run.endings)
    assert outcome.run.endings == plain.endings
    assert outcome.tokens_a_step > 1.8
    assert outcome.accepted(Source.GRAMMAR) > 2 * outcome.accepted(Source.METHOD)
