"""The CPU back end runs rows only for draft tokens that can bring the reply forward."""

import pytest

from tests.support import counting, inside
from tests.support.engines import Engine
from vllm_ascend_spec import upstream
from vllm_ascend_spec.ascend import trimming
from vllm_ascend_spec.speculation.tuner.prices import Prices
from vllm_ascend_spec.speculation.tuner.sources import first_chances
from vllm_ascend_spec.speculation.tuner.trimming import PRICED_ROWS, STEPS_TO_COOL

K = 7
TEXT = counting.reply(1, 40)
PROMPT = [*TEXT, 0, *TEXT[:8]]  # The reply goes on copying the text.
GREEDY = {"temperature": 0, "max_tokens": 20, "ignore_eos": True}


@pytest.fixture(scope="module")
def engine():
    spec = {"method": "ngram", "num_speculative_tokens": K, "adaptive_length": True}
    options = {"skip_tokenizer_init": True, "async_scheduling": True, "short_cuts": True}
    with Engine(counting.target(), spec, enable_prefix_caching=False, **options) as engine:
        yield engine


def rows_of_each_step(llm, prompt, params, per_row):
    """Returns the run, and the rows of each decode step when a row costs this share of a step."""
    runner, tuner, rows = inside.runner(llm), inside.scheduler(llm).planner.tuner, []
    seconds = [1 + per_row * count for count in PRICED_ROWS]
    tuner.prices = lambda: Prices(first_chances(has_a_drafter=False), seconds, K)
    tuner.dictate([K])

    def noting(output, *args, own=runner.prepare_inputs):
        rows.append(output.total_num_scheduled_tokens)
        return own(output, *args)

    runner.prepare_inputs = noting
    try:
        return inside.generate(llm, [prompt], [GREEDY | params]), rows[1:]
    finally:
        del runner.prepare_inputs


def test_no_row_and_no_step_is_run_past_max_tokens(engine):
    run, rows = engine.run(rows_of_each_step, PROMPT, {}, 0.01)
    assert run.tokens == [TEXT[8:28]] and rows == [1 + K, 1 + K, 3]


def test_no_draft_is_verified_past_a_stop_token(engine):
    run, rows = engine.run(rows_of_each_step, PROMPT, {"stop_token_ids": [TEXT[19]]}, 0.01)
    # The last step was scheduled before the stop token arrived, as it is in plain decoding.
    assert run.tokens == [TEXT[8:20]] and rows == [1 + K, 3, 1]


@pytest.mark.parametrize("prompt, per_row", [([4], 0.01), (PROMPT, 1)], ids=["no match", "dear"])
def test_rows_that_are_cut_are_not_counted_as_drafts(engine, prompt, per_row):
    run, rows = engine.run(rows_of_each_step, prompt, {}, per_row)
    assert run.tokens == [counting.reply(prompt[-1], 20)] and rows == [1] * 19
    assert not run.drafted


def coldness_in_each_step(llm, prompt):
    noted = []

    def noting(drafts, *args, own=trimming.rows_to_keep):
        noted.append(drafts[0].is_cold)
        return own(drafts, *args)

    with upstream.temporarily(trimming, rows_to_keep=noting):
        rows_of_each_step(llm, prompt, {"max_tokens": 30}, 0.01)
    return noted


def test_a_request_cools_only_while_it_does_not_copy(engine):
    never_copies = engine.run(coldness_in_each_step, [4])
    assert never_copies == sorted(never_copies) and never_copies.index(True) == STEPS_TO_COOL - 1
    # This one has the same slot. It counts up to the prompt's text, and then copies that.
    copies_late = engine.run(coldness_in_each_step, [*TEXT[10:], 0, TEXT[0]])
    assert copies_late[STEPS_TO_COOL] and not copies_late[0] and not copies_late[-1]
