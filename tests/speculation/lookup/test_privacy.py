"""What one user was told drafts for no other, unless they share a salt or the operator says so."""

import pytest
from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

from tests.support import counting, cuda_stand_in, inside
from tests.support.checkpoints import tiny
from tests.support.engines import Engine
from tests.support.guests import guest
from tests.support.references import tokenizer
from tests.support.settings import assert_refused

pytestmark = pytest.mark.xdist_group("guests")  # They share a fork server.
slow = pytest.mark.slow
LENGTH, PASSES = 30, 2
SUFFIX = {"method": "suffix", "num_speculative_tokens": 7}
FIXED, SHARED = {"adaptive_length": False}, {"share_replies": True}
SMALL = {"max_num_seqs": 2, "enable_prefix_caching": False}
UNKNOWN_WORKER = {"worker_cls": cuda_stand_in.UNKNOWN_WORKER}
OWN_SCHEDULER = "vllm.v1.core.sched.async_scheduler.AsyncScheduler"


def with_lookup():
    return {"model": counting.target(), "num_speculative_tokens": PASSES, "with_lookup": True}


def on_our_device(spec):
    return Engine(counting.target(), spec, **SMALL)


def as_a_guest(spec, **options):
    # vLLM's kernel takes Triton's interpreter minutes over a corpus of the default size.
    spec |= {"suffix_decoding_corpus_tokens": 1024}
    return guest(spec, counting.target(), enforce_eager=True, **SMALL, **options)


def observe(llm, prompt, salt=None, **params):
    """All that a user sees of speculation, and the drafts behind it."""
    params = {"temperature": 0, "max_tokens": LENGTH, "ignore_eos": True} | params
    prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
    engine, chunks, before = llm.llm_engine, [], inside._counters(llm)[0]
    with inside.recorded_drafts(llm) as drafts:
        asked = SamplingParams(**params, output_kind=RequestOutputKind.DELTA)
        engine.add_request("user", prompt | {"cache_salt": salt}, asked)
        while engine.has_unfinished_requests():
            chunks += [list(output.outputs[0].token_ids) for output in engine.step()]
        inside.drain(llm)
    counters = inside._counters(llm)[0] - before
    counts = [counters[f"spec_decode_num_{kind}_tokens"] for kind in ("draft", "accepted")]
    return {"chunks": chunks, "counts": counts, "drafts": dict(drafts["user"])}


def longest_chunk(engine, token, salt=None):
    seen = engine.run(observe, [token], salt)
    assert [token for chunk in seen["chunks"] for token in chunk] == counting.reply(token, LENGTH)
    return max(map(len, seen["chunks"]))


SET_UPS = {
    "suffix": lambda own: on_our_device(SUFFIX | own),
    "with_lookup": lambda own: on_our_device(with_lookup() | own),
    "guest": lambda own: as_a_guest(SUFFIX | own),
}
ONE_IN_CI = ["suffix", pytest.param("with_lookup", marks=slow), pytest.param("guest", marks=slow)]


@pytest.mark.parametrize("name", SET_UPS)
def test_a_request_sees_the_same_whether_or_not_another_user_has_had_its_reply(name):
    with SET_UPS[name](FIXED) as engine:
        first = engine.run(observe, [5])
        for salt in (None, "a", "b", None):
            assert engine.run(observe, [5], salt) == first
        assert len(engine.run(observe, [5], "a")["chunks"]) < len(first["chunks"])


@pytest.mark.parametrize("name", ONE_IN_CI)
def test_under_the_tuner_nothing_is_looked_up_but_within_a_salt(name):
    """The tuner's lengths follow the clock, so only the source of the drafts can be compared."""
    without_lookups = 1 + PASSES * (name == "with_lookup")
    with SET_UPS[name]({}) as engine:
        longest_chunk(engine, 5, "a")
        assert max(longest_chunk(engine, 5) for _ in range(8)) <= without_lookups
        # Left to itself, the tuner may rightly have given up by now.
        engine.run(inside.dictate_steps, [7, 0, 7, 3])
        assert longest_chunk(engine, 5) <= without_lookups < longest_chunk(engine, 5, "a")


@pytest.mark.parametrize("name", ONE_IN_CI)
def test_with_the_operators_key_unsalted_requests_gain_and_salted_ones_stay_apart(name):
    with SET_UPS[name](FIXED | SHARED) as engine:
        alone = longest_chunk(engine, 5)
        assert longest_chunk(engine, 5) > alone == longest_chunk(engine, 5, "a")
        assert longest_chunk(engine, 6, "a") == longest_chunk(engine, 6) == alone


def test_a_code_in_one_users_reply_cannot_be_probed_digit_by_digit():
    sentence, code = "Your code is ", "481736"

    def forced(text):
        return {"structured_outputs": StructuredOutputsParams(choice=[text]), "ignore_eos": False}

    def places_given_away(engine, salt):
        told = engine.run(observe, "Tell me.", salt, **forced(sentence + code))
        start, places = [t for chunk in told["chunks"] for t in chunk][: -len(code) - 1], 0
        for place, digit in enumerate(code):
            # All that B knows so far. The last token of it is the first of B's reply.
            *prompt, last = start + tokenizer().encode(code[:place])
            right, wrong = (
                engine.run(observe, prompt, salt, **forced(f"{tokenizer().decode(last)}{guess}."))
                for guess in (digit, "0")
            )
            places += right["counts"][1] > wrong["counts"][1]
        return places

    spec = SUFFIX | FIXED | {"grammar_drafts": False}  # A choice would draft its own text.
    with Engine(tiny("small-vocabulary"), spec, **SMALL) as engine:
        assert places_given_away(engine, None) == 0
        assert places_given_away(engine, "the same user") >= 4


@slow
@pytest.mark.parametrize(
    "options",
    [UNKNOWN_WORKER, {"scheduler_cls": OWN_SCHEDULER}],
    ids=["another worker", "another scheduler"],
)
def test_a_guest_that_cannot_apply_salts_keeps_no_reply(options):
    with as_a_guest(dict(SUFFIX), **options) as engine:
        assert [longest_chunk(engine, 5, salt) for salt in ("a", "b", None, None)] == [1] * 4


@slow
def test_such_a_guest_keeps_replies_if_the_operator_shares_them():
    with as_a_guest(SUFFIX | SHARED, **UNKNOWN_WORKER) as engine:
        assert longest_chunk(engine, 5) == 1 < longest_chunk(engine, 5)


def test_start_up_says_that_replies_are_shared_and_refuses_the_key_where_none_are_kept(ask):
    assert "share_replies is on" in ask(SUFFIX | SHARED)[1]
    assert "share_replies" not in ask(SUFFIX)[1]
    ngram = {"method": "ngram", "num_speculative_tokens": 3}
    assert_refused(ask(ngram | SHARED), "share_replies would have no effect")
