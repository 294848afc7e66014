"""Whatever lengths the tuner picks, replies and draft tokens stay right."""

import time
from types import SimpleNamespace

import pytest

from tests.support import inside, methods, planned, references, tiny_heads
from tests.support.checkpoints import tiny
from tests.support.drafting import count_reference_drafts
from tests.support.engines import Engine
from tests.support.prompts import CYCLE, EIGHT

TARGET = "small-vocabulary"
PROMPTS = [[3, 4, 5, 6] * 33, [9, 8, 7], [9, 4, 9, 4, 9]]
GREEDY = {"temperature": 0, "max_tokens": 24, "ignore_eos": True}
STOPS_AND_RESUMES = [0] * 7 + [4, 1, 0, 3, 2, 4]


@pytest.mark.parametrize("name", methods.slow_but_for([*methods.IN_CI, "mtp"]))
def test_the_real_tuner_and_then_any_lengths_give_the_references_replies_and_draft_tokens(name):
    spec, target = tiny_heads.spec(name) | {"adaptive_length": True}, tiny_heads.target(name)
    right = references.greedy(target, PROMPTS, 24)
    with Engine(target, spec, max_num_seqs=4) as engine:
        engine.run(inside.use_corpus, False)
        tuned, shapes = engine.run(inside.generate_noting_graphs, PROMPTS, GREEDY)
        assert tuned.tokens == right and {(4, 1), (4, 2)} <= shapes
        count_reference_drafts(spec, target, tuned)

        engine.run(inside.forget_prefixes)
        engine.run(inside.dictate_steps, [0])
        engine.generate(PROMPTS[:1], max_tokens=2)  # This caches a block that no drafter filled.
        compared = 0
        for dictate, count in [(inside.dictate_steps, 1), (inside.dictate_requests, 3)]:
            engine.run(dictate, STOPS_AND_RESUMES)
            run = engine.generate(PROMPTS[:count], **GREEDY)
            assert run.tokens == right[:count] and run.outputs[0].num_cached_tokens == 128
            compared += count_reference_drafts(spec, target, run)
        assert compared > 20

        seeded = []
        for lengths in ([0], [0, 3, 1, 4]):
            engine.run(inside.dictate_requests, lengths)
            seeded.append(engine.generate(PROMPTS, temperature=1, seed=3, max_tokens=12).tokens)
        assert seeded[0] == seeded[1]

        engine.run(inside.dictate_requests, [0, 0, 0, 1, 0, 2, 4, 3, 3, 1, 1])
        foreseen, replayed = engine.run(planned.foreseen_and_replayed, PROMPTS, GREEDY)
        assert foreseen == replayed and None in replayed and len(set(replayed)) > 4
        if name == "draft_model":
            assert_one_kv_catch_up_serves_all_in_as_few_chunks_as_fit(engine, spec, target)


def assert_one_kv_catch_up_serves_all_in_as_few_chunks_as_fit(engine, spec, target):
    def chunks_and_run(llm, prompts):
        drafter, chunks = inside.runner(llm).speculator, []
        fill = drafter._fill_cache
        drafter._fill_cache = lambda step, pieces: (chunks.append(pieces), fill(step, pieces))
        inside.forget_prefixes(llm)
        inside.dictate_steps(llm, [0] * 4 + [4] * 100)
        inside.runner(llm).step_counts.clear()
        run = inside.generate(llm, prompts, [GREEDY] * len(prompts))
        del drafter._fill_cache
        waits = sum(step.waits.total() for step in list(inside.runner(llm).step_counts)[1:])
        return [[count for count, *_ in pieces] for pieces in chunks], run, waits

    prefix = [3, 4, 5, 6, 7] * 52  # It has two whole blocks, which are read once.
    prompts = [[*prefix, 8], [*prefix, 9, 9], [9, 8, 7], [7, 9, 4] * 100]
    (first, second), run, waits = engine.run(chunks_and_run, prompts)
    assert len(first) == 4 and sum(first) == 512 and len(second) == 1 and second[0] < 100
    assert count_reference_drafts(spec, target, run) > 40 and waits == 0


@pytest.mark.parametrize("method", ["eagle", "eagle3", "mtp", "dflash", "dspark"], indirect=True)
def test_a_head_whose_tokens_are_accepted_keeps_its_state_while_lengths_change(method, engine):
    def generate_dictated(llm, prompts):
        planner = inside.scheduler(llm).planner
        inside.dictate_requests(llm, [4, 0, 0, 1, 4, 2, 0])
        planner.adaptive = True
        try:
            return inside.generate(llm, prompts, [GREEDY] * len(prompts))
        finally:
            planner.adaptive = False

    run = engine.run(generate_dictated, [CYCLE, EIGHT[0]])
    assert count_reference_drafts(methods.spec(method), methods.target(method), run) > 20
    assert run.accepted > 8


def test_a_pause_between_steps_is_not_taken_for_their_cost():
    def seconds_of_steps_an_hour_apart(llm):
        from vllm import SamplingParams

        from vllm_ascend_spec.speculation.scheduler import scheduler

        now, seconds = [0], []
        scheduler.time = SimpleNamespace(perf_counter=lambda: now[0] + time.perf_counter())
        tuner = inside.scheduler(llm).planner.tuner
        note = tuner.note
        tuner.note = lambda outcome: (seconds.append(outcome.seconds), note(outcome))
        params = SamplingParams(max_tokens=8, ignore_eos=True)
        llm.llm_engine.add_request("0", {"prompt_token_ids": [7, 8, 9]}, params)
        while llm.llm_engine.has_unfinished_requests():
            llm.llm_engine.step()
            now[0] += 3600
        return seconds

    spec = tiny_heads.spec("ngram") | {"adaptive_length": True}
    with Engine(tiny(TARGET), spec, short_cuts=True) as engine:
        assert 0 < max(engine.run(seconds_of_steps_an_hour_apart)) < 3600
