"""What n-gram and suffix draft beyond upstream's kernels, and for whom."""

import pytest
from vllm import SamplingParams

from tests.support import counting, inside
from tests.support.engines import Engine

K = 7
GREEDY = {"temperature": 0, "max_tokens": 17, "ignore_eos": True}


def start(method, **options):
    spec = {"method": method, "num_speculative_tokens": K, "adaptive_length": False}
    return Engine(counting.target(), spec, skip_tokenizer_init=True, enforce_eager=True, **options)


@pytest.fixture(scope="module")
def suffix():
    with start("suffix") as engine:
        yield engine


@pytest.mark.parametrize("method", ["ngram", "suffix"])
def test_a_reply_of_one_repeated_token_gets_every_draft(method):
    with start(method) as engine:
        run = engine.generate([[3] * 8], logit_bias={3: 100}, **GREEDY)
    assert run.tokens == [[3] * 17] and run.tokens_a_step == K + 1


def test_on_the_cpu_a_short_match_gets_few_rows_and_no_match_gets_none():
    def first_rows(llm, prompts):
        runner, rows = inside.runner(llm), []

        def noting(output, *args, own=runner.prepare_inputs):
            rows.append(
                [output.num_scheduled_tokens[name] for name in sorted(output.num_scheduled_tokens)]
            )
            return own(output, *args)

        runner.prepare_inputs = noting
        inside.generate(llm, prompts, [GREEDY | {"temperature": 0}] * len(prompts))
        return rows[1]

    text = counting.reply(1, 20)
    prompts = [*([*text, 0, *text[1:size]] for size in (2, 3, 5)), [4]]
    with start("suffix", short_cuts=True, async_scheduling=True) as engine:
        assert engine.run(first_rows, prompts) == [1 + 3, 1 + 5, 1 + K, 1]


def accepted(llm, first_token, *salts):
    """For the same prompt under each of these salts, in one batch."""
    prompts = [{"prompt_token_ids": [first_token], "cache_salt": salt} for salt in salts]
    with inside.recorded_drafts(llm) as drafts:
        outputs = llm.generate(
            prompts, SamplingParams(**GREEDY | {"max_tokens": 6}), use_tqdm=False
        )
        inside.drain(llm)
    assert all(o.outputs[0].token_ids == counting.reply(first_token, 6) for o in outputs)
    return [bool(drafts[output.request_id]) for output in outputs]


def test_replies_are_shared_only_among_requests_with_the_same_salt(suffix):
    suffix.run(inside.use_corpus, True)
    assert suffix.run(accepted, 5, "a") == [False]
    assert suffix.run(accepted, 5, "b", "a", None) == [False, True, False]
    assert suffix.run(accepted, 6, None) == [False]
    assert suffix.run(accepted, 6, "a", None, "c") == [False, False, False]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ngram", "suffix"])
def test_the_triton_lookups_draft_from_inside_a_graph(method):
    spec = {"method": method, "num_speculative_tokens": K, "adaptive_length": False}
    options = {"env": {"ASCEND_SPEC_KERNELS": "triton"}, "max_num_seqs": 2}
    with Engine(counting.target(), spec, skip_tokenizer_init=True, **options) as engine:
        assert engine.run(launches_in_graphs_of_drafts) == {(1, 1)}
        run = engine.generate([[3] * 8], logit_bias={3: 100}, **GREEDY)
        assert run.tokens == [[3] * 17] and run.tokens_a_step == K + 1
        if method == "suffix":
            engine.run(inside.use_corpus, True)
            assert engine.run(accepted, 5, "a") == [False]
            assert engine.run(accepted, 5, "b", "a") == [False, True]


def launches_in_graphs_of_drafts(llm):
    graphs = inside.runner(llm).cudagraph_manager.graphs
    launches = [
        graphs[key].captured.counts.launches for key in graphs if key.stage.name == "DRAFTS"
    ]
    return {(each["triton::scan_history"], each["triton::write_drafts"]) for each in launches}


def test_a_salts_number_is_given_again_only_once_its_replies_are_forgotten(suffix):
    def allow_two_salts(llm):
        inside.generate(llm, [[1]], [{"max_tokens": 1}])  # the worker hears of earlier ends
        salted = inside.runner(llm).speculator.salted
        salted.marks.max_number, salted._numbers = 2, {}
        inside.use_corpus(llm, True)

    suffix.run(allow_two_salts)
    assert [suffix.run(accepted, 7, salt) for salt in "abcdec"] == [[False]] * 6
    assert suffix.run(accepted, 7, "c") == [True]


def test_each_turn_of_a_streamed_input_has_its_own_cap(suffix):
    def most_tokens_a_step(llm, caps):
        engine, found = llm.llm_engine, []
        for cap in caps:
            own = {"logit_bias": {3: 100}, "extra_args": {"num_speculative_tokens": cap}}
            prompt = {"type": "token", "prompt_token_ids": [3] * 8}
            turn = engine.input_processor.process_inputs(
                "turns", prompt, SamplingParams(**GREEDY, **own), ("generate",), resumable=True
            )
            engine.engine_core.add_request(turn)
            outputs = []
            while not any(output.finish_reason is not None for output in outputs):
                outputs += engine.engine_core.get_output().outputs
            found.append(max(len(output.new_token_ids) for output in outputs))
        engine.engine_core.abort_requests(["turns"])
        return found

    assert suffix.run(most_tokens_a_step, [0, 5, 2]) == [1, 6, 3]
