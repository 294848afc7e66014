"""Faults that users of speculative decoding meet."""

import json
from functools import cache

import pytest
import torch
from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

from tests.support import inside, methods, references
from tests.support.checkpoints import smol
from tests.support.engines import Engine
from tests.support.prompts import CYCLE, EIGHT, LOOP, chat
from vllm_ascend_spec.ascend.sampler import SamplingMode

pytestmark = pytest.mark.in_ci_for("eagle3")
# Verification does not know which method drafted. These give it runs with missing tokens, runs that
# are all accepted, and mixed ones. A test without this mark runs for every method.
for_each_kind_of_draft = pytest.mark.only_for("ngram", "draft_model", "eagle3")
COUNTING = LOOP + "one two"  # LOOP ends in a space, after which this model switches to digits
SCHEMA = {
    "type": "object",
    "properties": {"colours": {"type": "array", "items": {"enum": ["red green blue", "yellow"]}}},
    "required": ["colours"],
}
NEAR_MISS = '{"colours": ["red green blue yellow", "red green blue yellow"]}\n' * 3
GRAMMAR = {"structured_outputs": StructuredOutputsParams(json=SCHEMA)}
_plain_runs = {}


@cache
def encode(text):
    return references.tokenizer().encode(text)


def beside_plain(engine, plain, prompts, params=None, **shared):
    """Both engines' runs, once their replies are known to agree and drafts to be accepted."""
    key = repr((prompts, params, shared))
    if key not in _plain_runs:
        _plain_runs[key] = plain.generate(prompts, params, **shared)
    run = engine.generate(prompts, params, **shared)
    assert run.endings == _plain_runs[key].endings
    assert run.accepted > 0
    return run, _plain_runs[key]


@pytest.mark.slow
def test_drafts_past_the_context_end_the_reply_at_its_limit(method, rehearsed, plain):
    prompts = [encode(LOOP * 2)[:length] for length in range(56, 64)]
    wanted = plain.generate(
        prompts, [{"max_tokens": 64 - len(p)} for p in prompts], ignore_eos=True
    )
    options = {"max_model_len": 64, "enforce_eager": True, "short_cuts": not rehearsed}
    with Engine(methods.target(method), methods.spec(method), **options) as engine:
        run = engine.generate(prompts, max_tokens=99, ignore_eos=True)
        assert run.endings == wanted.endings and run.accepted
        assert {ending[2] for ending in run.endings} == {"length"}
        assert len(engine.generate([CYCLE], max_tokens=5).tokens[0]) == 5


@for_each_kind_of_draft
def test_a_stop_token_and_the_cap_in_one_run(engine, plain):
    prompt = "red green blue yellow one two three four five six " * 2 + "red"
    (reply,) = plain.generate([prompt], max_tokens=8).tokens
    assert len(set(reply)) == 8
    cells = [
        {"stop_token_ids": [reply[j - 1]], "max_tokens": cap}
        for j in range(1, 9)
        for cap in range(max(j - 1, 1), j + 4)
    ]
    run, _ = beside_plain(engine, plain, [prompt] * len(cells), cells)
    assert {ending[2] for ending in run.endings} == {"stop", "length"}


@for_each_kind_of_draft
def test_eos_inside_a_run_ends_the_reply_and_the_count(engine, plain):
    turn = chat("Say the colours.") + "red green blue yellow<|im_end|>\n"
    words = ["yes", "no", "red", "north", "one"]
    prompts = [turn * 2 + chat("Say the colours.")]
    prompts += [(chat("Hi") + f"{word}<|im_end|>\n") * 2 + chat("Hi") for word in words]
    params = [{"temperature": 0, "max_tokens": 10}] * len(prompts)
    beside_plain(engine, plain, prompts, params)
    run, counts = engine.run(
        inside.count_reports, lambda llm: inside.generate(llm, prompts, params)
    )
    assert [ending[2] for ending in run.endings].count("stop") >= 5
    decoded = sum(len(reply) - 1 for reply in run.tokens)  # the first token is the prefill's
    assert counts["tokens"] == decoded == counts["steps"] + run.accepted
    assert run.counters["spec_decode_num_drafts"] == counts["steps"] - counts["no_match"]


def stream(llm, prompt, params):
    engine, chunks = llm.llm_engine, []
    engine.add_request(
        "stream", prompt, SamplingParams(**params, output_kind=RequestOutputKind.DELTA)
    )
    while engine.has_unfinished_requests():
        chunks += [output.outputs[0] for output in engine.step()]
    inside.drain(llm)
    return (
        "".join(chunk.text for chunk in chunks),
        [token for chunk in chunks for token in chunk.token_ids],
        sum(len(chunk.logprobs) for chunk in chunks),
    )


@pytest.mark.parametrize("stop", [" four five", " five six", " two th"])
@for_each_kind_of_draft
def test_nothing_leaks_past_a_stop_string(engine, plain, stop):
    params = {"temperature": 0, "stop": [stop], "logprobs": 2, "max_tokens": 20}
    run, wanted = beside_plain(engine, plain, [COUNTING], [params])
    reply = wanted.outputs[0].outputs[0]
    assert reply.stop_reason == stop and len(run.outputs[0].outputs[0].logprobs) == len(
        reply.logprobs
    )
    assert engine.run(stream, COUNTING, params) == (
        reply.text,
        reply.token_ids,
        len(reply.logprobs),
    )


def test_a_draft_that_the_grammar_forbids_is_rejected(engine, plain):
    run, _ = beside_plain(engine, plain, [NEAR_MISS, CYCLE], [GRAMMAR, {}], max_tokens=40)
    assert set(json.loads(run.endings[0][1])["colours"]) <= {"red green blue", "yellow"}
    assert run.endings[0][2] == "stop"


@for_each_kind_of_draft
def test_logprobs_are_transformers_for_every_token(engine):
    params = [{"logprobs": 5}, {"logprobs": 5, "temperature": 0.8, "prompt_logprobs": 1}, {}]
    run = engine.generate([CYCLE] * 3, params, max_tokens=12)
    assert run.accepted and run.outputs[2].outputs[0].logprobs is None
    for output, reply in zip(run.outputs[:2], run.tokens, strict=False):
        text = output.prompt_token_ids + reply
        wanted = references.log_probabilities(smol("135M"), text)
        entries = (output.prompt_logprobs or [None] * len(output.prompt_token_ids))[1:]
        assert len(output.outputs[0].logprobs) == len(reply)
        for place, entry in enumerate(entries + list(output.outputs[0].logprobs)):
            assert entry is None or text[place + 1] in entry
            for token, logprob in (entry or {}).items():
                assert logprob.logprob == pytest.approx(float(wanted[place, token]), abs=1e-3)


@for_each_kind_of_draft
def test_penalties_count_tokens_and_not_steps(engine, plain):
    params = [{"frequency_penalty": -2}, {"frequency_penalty": 0.5}, {"repetition_penalty": 1.3}]
    params += [{"presence_penalty": 1.5}, {}]
    run, _ = beside_plain(engine, plain, [COUNTING] * len(params), params, max_tokens=24)
    assert len(set(map(tuple, run.tokens))) > 1


@for_each_kind_of_draft
def test_min_tokens_holds_back_a_stop_inside_a_run(engine, plain):
    params = [{"min_tokens": least} for least in range(1, 13)]
    shared = {"max_tokens": 14, "stop_token_ids": encode(" two")}
    run, _ = beside_plain(
        engine, plain, ["one two three four five six " * 2 + "one two"] * 12, params, **shared
    )
    assert all(len(reply) > least for least, reply in enumerate(run.tokens, start=1))


@for_each_kind_of_draft
def test_a_setting_reaches_every_token_of_a_run(engine, plain):
    (five,) = encode(" five")
    params = [{"logit_bias": {five: -100}}, {"bad_words": ["five"]}, {"bad_words": ["four five"]}]
    params += [{"min_p": 1.0, "temperature": 1.0}, {}]
    run, _ = beside_plain(engine, plain, [COUNTING] * len(params), params, max_tokens=14)
    assert five not in run.tokens[0] + run.tokens[1] and "four five" not in run.endings[2][1]
    assert run.tokens[3] == run.tokens[4] and five in run.tokens[4]


def test_a_seed_gives_plain_decodings_reply_every_time_and_on_another_engine(
    engine, cramped, plain
):
    prompts, seeded = [CYCLE, EIGHT[0]], {"temperature": 1.0, "seed": 42, "max_tokens": 12}
    for speculating in [engine] * 5 + [cramped]:
        beside_plain(speculating, plain, prompts, **seeded)


def test_neighbours_do_not_change_a_reply(engine, plain):
    prompts = [CYCLE, EIGHT[1], CYCLE, "Zq", COUNTING * 3]
    params = [
        {},
        {"temperature": 1.0, "seed": 3, "top_k": 40, "top_p": 0.9},
        {"temperature": 1.0},
        {},
        {},
    ]
    engine.run(inside.forget_prefixes)
    engine.run(inside.set_token_budget, 48)  # the last request is in prefill for several steps
    try:
        run = engine.generate(prompts, params, max_tokens=14)
    finally:
        engine.run(inside.set_token_budget)
    assert run.accepted
    for index in (0, 1, 3):
        assert (
            run.tokens[index]
            == plain.generate([prompts[index]], [params[index]], max_tokens=14).tokens[0]
        )


@pytest.mark.parametrize("asynchronous", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_no_stale_drafts_after_preemption(engine, cramped, plain, asynchronous):
    # All six fit in one shared block and one of their own, until their replies cross into another.
    shared = encode(CYCLE * 8)[: 246 - len(encode(NEAR_MISS))]
    prompts = [
        shared + encode(NEAR_MISS),
        shared + encode(CYCLE * 2)[-len(encode(NEAR_MISS)) :],
    ] * 3
    params = [{"temperature": 0, "max_tokens": 20} | own for own in [GRAMMAR, {}] * 3]
    run = (engine if asynchronous else cramped).run(
        inside.generate_in_few_blocks, 4, prompts, params
    )
    key = "preemption"
    _plain_runs[key] = _plain_runs.get(key) or plain.generate(prompts[:2], params[:2])
    assert run.counters["num_preemptions"] > 0 and run.accepted
    assert run.endings == _plain_runs[key].endings * 3


def generate_with_a_poisoned_row(llm, poison, position):
    runner, poisoned = inside.runner(llm), []
    sample = runner.rejection_sampler

    def poisoning(logits, batch, draft_logits):
        first = batch.req_ids.index(min(batch.req_ids, key=lambda name: int(name.split("-")[0])))
        if not poisoned and batch.num_draft_tokens_per_req[first] == methods.K:
            row = int(batch.cu_num_logits_np[first])
            drafts = batch.input_ids[batch.logits_indices[row + 1 : row + 1 + position], None]
            logits[row : row + position].scatter_(1, drafts.long(), 1e4)  # so that it is reached
            poisoned.append(logits[row + position].fill_(poison))
        return sample(logits, batch, draft_logits)

    runner.rejection_sampler, runner.sampler.mode_of = poisoning, lambda slots: SamplingMode.EAGER
    params = [{"temperature": 0, "max_tokens": 8, "ignore_eos": True}] * 2
    try:
        return inside.count_reports(
            llm, lambda llm: inside.generate(llm, [CYCLE, COUNTING], params)
        )
    finally:
        runner.rejection_sampler = sample
        del runner.sampler.mode_of


@pytest.mark.parametrize("poison", [torch.nan, -torch.inf])
@for_each_kind_of_draft
def test_nan_logits_stay_in_range_and_in_their_request(engine, plain, poison):
    wanted = plain.generate([CYCLE, COUNTING], max_tokens=8, ignore_eos=True).tokens
    for position in (0, 2, methods.K):
        run, counts = engine.run(generate_with_a_poisoned_row, poison, position)
        assert all(0 <= token < 49152 for token in run.tokens[0]) and run.accepted
        assert run.tokens[0][position + 1] == 0
        assert run.tokens[1] == wanted[1] and counts["unusable"] == 1


def generate_with_a_nan_in_a_graph(llm):
    runner, poisoned = inside.runner(llm), []

    def poisoning(states, batch, grammar, sample=runner.sample):
        if poisoned or not runner.cudagraph_manager.target:
            return sample(states, batch, grammar)
        first = batch.req_ids.index(min(batch.req_ids, key=lambda name: int(name.split("-")[0])))
        row = states[int(batch.cu_num_logits_np[first])]
        poisoned.append(row.clone())
        row.fill_(torch.nan)
        outcome = sample(states, batch, grammar)
        row.copy_(poisoned[0])  # a head reads it next
        return outcome

    runner.sample = poisoning
    params = [{"temperature": 0, "max_tokens": 8, "ignore_eos": True}] * 2
    try:
        return inside.count_reports(
            llm, lambda llm: inside.generate(llm, [CYCLE, COUNTING], params)
        )
    finally:
        del runner.sample


def test_nan_logits_stay_in_their_request_when_verification_is_a_graph(engine, plain):
    wanted = plain.generate([CYCLE, COUNTING], max_tokens=8, ignore_eos=True).tokens
    run, counts = engine.run(generate_with_a_nan_in_a_graph)
    assert run.tokens[0][1] == 0 and run.tokens[1] == wanted[1] and counts["unusable"] == 1


@for_each_kind_of_draft
def test_several_choices_differ_and_repeat(engine):
    def choices():
        run = engine.generate(
            [EIGHT[0], CYCLE], [{"n": 4}, {}], temperature=1.0, seed=7, max_tokens=8
        )
        assert run.accepted
        return [tuple(choice.token_ids) for choice in run.outputs[0].outputs]

    first = choices()
    assert len(first) == 4 and len(set(first)) > 1 and choices() == first


def churn(llm, prompts):
    """Of 40 requests a third leave after their first output, and a third want one token."""
    engine, replies = llm.llm_engine, {}
    for index in range(40):
        params = SamplingParams(
            temperature=0, max_tokens=1 if index % 3 == 1 else 9, ignore_eos=True
        )
        engine.add_request(f"r{index}", prompts[index % 2], params)
    with inside.recorded_drafts(llm) as log:
        while engine.has_unfinished_requests():
            for output in engine.step():
                if int(output.request_id[1:]) % 3 == 0:
                    engine.abort_request([output.request_id])
                replies[output.request_id] = list(output.outputs[0].token_ids)
    return {index: (replies[f"r{index}"], log[f"r{index}"]) for index in range(2, 40, 3)}


def test_no_state_outlives_its_request(cramped):
    prompts = ["red green blue yellow " * 2 + "red", chat("What is a cat?")]
    cramped.run(inside.use_corpus, False)
    solo = [cramped.generate([prompt], max_tokens=9, ignore_eos=True) for prompt in prompts]
    assert solo[0].accepted + solo[1].accepted
    for index, (reply, drafts) in cramped.run(churn, prompts).items():
        wanted = solo[index % 2]
        assert reply == wanted.tokens[0]
        # Alone, a request's last step drafts nothing.
        assert wanted.drafts[0].items() <= drafts.items()


def test_a_request_can_opt_out_or_cap_its_length(engine, plain):
    def run_with(cap):
        params = [
            {"temperature": 0, "max_tokens": 13, "extra_args": {"num_speculative_tokens": cap}}
        ]
        return engine.run(
            inside.count_reports, lambda llm: inside.generate(llm, prompts, params * 2)
        )

    prompts = [CYCLE, EIGHT[2]]
    (off, counts), (capped, _) = run_with(0), run_with("2")
    assert off.tokens == capped.tokens == plain.generate(prompts, max_tokens=13).tokens
    assert off.drafted == 0 and counts["opted_out"] == 24
    assert capped.accepted and capped.verified_by_position[1] > capped.verified_by_position[2] == 0
