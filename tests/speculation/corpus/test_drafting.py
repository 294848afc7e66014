"""A corpus drafts on our own device, in rehearsal."""

from dataclasses import replace
from functools import partial

import pytest

from tests.support import corpora, counting, inside, references, steps, tiny_heads
from tests.support.copies import edited, replies
from tests.support.engines import Engine, EngineError
from tests.support.methods import ALL
from vllm_ascend_spec.speculation.tuner.sources import Source

slow = pytest.mark.slow
K, COUNT, STRANGER = 7, 30, 1
SMALL = {"skip_tokenizer_init": True, "max_num_seqs": 4}
SMALL["compilation_config"] = {"decode_cudagraph_capture_request_sizes": [4]}
# An n-gram of 60 tokens is never found, so every draft token is the corpus's.
NO_MATCH = {"method": "ngram", "prompt_lookup_min": 60, "prompt_lookup_max": 60}
# The target counts in sixes. The corpus has most of the first reply, the second with edits, and
# no token of the third.
PROMPTS = [[9, 9, 2], [64], [5]]
DOCUMENTS = [counting.reply(2, 20), edited(counting.reply(64, COUNT), STRANGER)]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return corpora.write(tmp_path_factory.mktemp("corpus") / "replies.jsonl", DOCUMENTS)


@pytest.fixture(scope="module")
def engine(corpus):
    with Engine(counting.target(), NO_MATCH | corpus | {"num_speculative_tokens": K}, **SMALL) as e:
        e.run(inside.dictate_steps, [K])
        yield e


def test_it_drafts_what_a_plain_loop_does_for_any_salt_and_is_credited(engine):
    for salt in (None, "a"):
        outcome = replies(engine, PROMPTS, COUNT, salt=salt)
        assert outcome.tokens == [counting.reply(prompt[-1], COUNT) for prompt in PROMPTS]
        for prompt, reply, drafts in zip(PROMPTS, outcome.tokens, outcome.run.drafts, strict=True):
            for length in drafts.keys() & range(len(prompt) + COUNT):
                assert drafts[length] == corpora.draft(DOCUMENTS, (prompt + reply)[:length], K)[0]
        assert [bool(drafts) for drafts in outcome.run.drafts] == [True, True, False]
        assert outcome.accepted(Source.CORPUS) == outcome.run.accepted > COUNT
        assert outcome.drafted(Source.CORPUS) == outcome.run.drafted > outcome.run.accepted


def test_a_seeded_reply_is_that_of_plain_decoding(engine):
    plain = {"extra_args": {"num_speculative_tokens": 0}}
    seeded = {"temperature": 0.14, "seed": 3, "max_tokens": COUNT, "ignore_eos": True}
    run = engine.generate([[2], [2]], [{}, plain], **seeded)
    assert run.tokens[0] == run.tokens[1] != counting.reply(2, COUNT)
    assert 0 < run.accepted < run.drafted


def test_a_steady_step_has_no_wait_and_at_most_20_launches(engine):
    found = engine.run(steps.counts_of_steady_steps, 3, 12)
    assert {(step.launches["graph"], step.waits.total()) for step in found} == {(5, 0)}
    launches = sorted(step.launches.total() for step in found)
    assert launches[len(launches) // 2] <= 20, launches


@slow
def test_beside_a_drafter_and_a_lookup_it_drafts_15_tokens_under_a_salt(corpus):
    spec = {"model": counting.target(), "num_speculative_tokens": 2, "with_lookup": True}
    with Engine(counting.target(), spec | corpus | {"adaptive_length": False}, **SMALL) as engine:
        outcome = replies(engine, [DOCUMENTS[0][:3], [3]], 18, salt="a")
    assert outcome.tokens == [counting.reply(DOCUMENTS[0][2], 18), counting.reply(3, 18)]
    assert outcome.run.drafts[0][4] == DOCUMENTS[0][4:19]
    assert outcome.accepted(Source.CORPUS) >= 13 and outcome.accepted(Source.METHOD) >= 10


@slow
@pytest.mark.parametrize("method", [each for each in ALL if each in ("suffix", "eagle3", "dflash")])
def test_it_drafts_beside_other_methods_on_graphs(tmp_path, method):
    model, prompts = tiny_heads.target(method), [list(range(3, 30)), [5, 6, 7]]
    right = references.greedy(model, prompts, COUNT)
    spec = tiny_heads.spec(method) | corpora.write(tmp_path / "a.jsonl", right)
    with Engine(model, spec | {"adaptive_length": False}, **SMALL) as engine:
        outcome = replies(engine, prompts, COUNT)
        found = engine.run(steps.counts_of_steady_steps, 3, 12)
    assert outcome.tokens == right and outcome.accepted(Source.CORPUS) > COUNT
    assert {(step.launches["graph"], step.waits.total()) for step in found} == {(5, 0)}
    launches = sorted(step.launches.total() for step in found)
    assert launches[len(launches) // 2] <= 20, launches


def give_the_last_rank_another_corpus(note):
    """A worker's error does not reach the engine's, so it is written to `note`."""
    from vllm.distributed import get_tp_group

    from vllm_ascend_spec.speculation.lookup import mixer

    def source(corpus, *args, original=mixer.CorpusSource):
        if get_tp_group().is_last_rank:
            corpus = replace(corpus, packed_tokens=corpus.packed_tokens[4:])
        try:
            return original(corpus, *args)
        except ValueError as error:
            with note.open("a") as file:
                file.write(str(error))
            raise

    mixer.CorpusSource = source


@slow
def test_ranks_get_the_corpus_with_their_config_and_must_agree_on_it(corpus, tmp_path):
    spec = NO_MATCH | corpus | {"num_speculative_tokens": K, "adaptive_length": False}
    options = SMALL | {"tensor_parallel_size": 2, "enforce_eager": True}
    with Engine(counting.target(), spec, **options) as engine:
        outcome = replies(engine, PROMPTS[:1], 17)
    assert outcome.tokens == [counting.reply(2, 17)]
    assert outcome.accepted(Source.CORPUS) == outcome.run.accepted > K
    differ = partial(give_the_last_rank_another_corpus, tmp_path / "error")
    with pytest.raises(EngineError):
        Engine(counting.target(), spec, before_start=differ, **options)
    assert "have read different corpora" in (tmp_path / "error").read_text()
