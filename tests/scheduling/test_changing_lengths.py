"""Whatever lengths the tuner picks, replies and drafts stay right."""

import itertools
import time
from types import SimpleNamespace

import pytest

from tests.support import inside, references, tiny_heads
from tests.support.checkpoints import tiny
from tests.support.engines import Engine

TARGET = "small-vocabulary"
PROMPTS = [[3, 4, 5, 6] * 33, [9, 8, 7]]


def dictate(llm, lengths):
    """Each request takes the next of these lengths, round and round."""
    turns = itertools.cycle(lengths)
    tuner = inside.scheduler(llm).planner.tuner
    tuner.choose = lambda requests, context: [min(next(turns), r.cap) for r in requests]


@pytest.mark.parametrize("name", ["draft_model", "eagle"])
def test_a_drafter_that_rested_drafts_as_if_it_had_not(name):
    spec = tiny_heads.spec(name) | {"adaptive_length": True}
    with Engine(tiny(TARGET), spec) as engine:

        def run_with(lengths, count, **params):
            engine.run(dictate, lengths)
            return engine.generate(PROMPTS[:count], max_tokens=40, ignore_eos=True, **params)

        run_with([0], 1)  # leaves blocks in the prefix cache that a draft model never filled
        steady, sampled = run_with([4], 2), run_with([4], 2, temperature=1, seed=3)
        assert steady.outputs[0].num_cached_tokens == 128
        assert steady.tokens == references.greedy(tiny(TARGET), PROMPTS, 40)
        assert name == "eagle" or steady.accepted == steady.drafted
        for count in (1, 2):
            run = run_with([0] * 7 + [4, 1, 0, 3, 2, 4], count)
            assert run.tokens == steady.tokens[:count] and run.drafted > 8
            assert name == "eagle" or run.accepted == run.drafted
            for length, drafts in run.drafts[0].items():
                assert steady.drafts[0].get(length, drafts)[: len(drafts)] == drafts
        assert run_with([0, 3, 1], 2, temperature=1, seed=3).tokens == sampled.tokens


def test_the_host_verifies_no_row_for_a_draft_that_was_not_found():
    def rows_of_each_step(llm, prompt):
        rows, runner = [], inside.runner(llm)
        execute = runner.execute_model

        def noting(output, *args, **kwargs):
            rows.append(output.total_num_scheduled_tokens)
            return execute(output, *args, **kwargs)

        runner.execute_model = noting
        inside.generate(llm, [prompt], [{"max_tokens": 9, "logit_bias": {5: 100}}])
        return rows

    spec = tiny_heads.spec("ngram")
    with Engine(tiny(TARGET), spec, async_scheduling=None) as engine:
        # No earlier 5 at first, and then one token follows the latest one.
        assert engine.run(rows_of_each_step, [7, 8, 9])[:3] == [3, 1, 2]


def test_a_pause_between_steps_is_not_taken_for_their_cost():
    def seconds_of_steps_an_hour_apart(llm):
        from vllm import SamplingParams

        from vllm_ascend_spec.scheduling import scheduler

        now, seconds = [0], []
        scheduler.time = SimpleNamespace(perf_counter=lambda: now[0] + time.perf_counter())
        costs = inside.scheduler(llm).planner.tuner.costs
        record = costs.record
        costs.record = lambda *args: (seconds.append(args[-1]), record(*args))
        params = SamplingParams(max_tokens=8, ignore_eos=True)
        llm.llm_engine.add_request("0", {"prompt_token_ids": [7, 8, 9]}, params)
        while llm.llm_engine.has_unfinished_requests():
            llm.llm_engine.step()
            now[0] += 3600
        return seconds

    spec = tiny_heads.spec("ngram") | {"adaptive_length": True}
    with Engine(tiny(TARGET), spec, async_scheduling=None) as engine:
        assert max(engine.run(seconds_of_steps_an_hour_apart)) < 3600
