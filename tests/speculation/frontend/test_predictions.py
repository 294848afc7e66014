"""OpenAI's Predicted Outputs, from its own client."""

import json
import math
import re
from contextlib import nullcontext
from uuid import uuid4

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.checkpoints import tiny
from tests.support.engines import WITHOUT_REHEARSAL, Engine
from tests.support.references import tokenizer
from tests.support.servers import KEY, serving

pytestmark = pytest.mark.xdist_group("predictions")
# A reply in words of one token each, so that its text gives the same tokens again.
WORDS = [token for token in range(256, 512) if re.fullmatch(r" [a-z]+", tokenizer().decode(token))]
MOST_OF_THE_REPLY = 40  # of 80 tokens


@pytest.fixture
def server(shared):
    """Has a fixed draft length. The tuner follows the clock, and after a run of wrong predictions
    it rightly stops drafting, so under it one test would decide the outcome of the next."""
    spec = {"method": "suffix", "num_speculative_tokens": 7, "adaptive_length": False}
    flags = ["--speculative-config", json.dumps(spec), f"--api-key={KEY}"]
    flags += ["--num-gpu-blocks-override=80", "--per-request-spec-decode-metrics=summary"]
    flags += [
        "--async-scheduling"
    ]  # As on an NPU. These tests are of the front end, and need no more.
    return shared(
        "predictions", lambda: serving(tiny("small-vocabulary"), *flags, **WITHOUT_REHEARSAL)
    )


def content(text):
    return {"type": "content", "content": text}


def ask(server, **fields):
    """Under a new salt, so that no earlier reply drafts for it."""
    body = {"cache_salt": uuid4().hex, "allowed_token_ids": WORDS} | fields.pop("extra_body", {})
    request = {"model": "m", "messages": [{"role": "user", "content": "a"}], "max_tokens": 80}
    request |= {"temperature": 2, "seed": 1}
    return server.client.chat.completions.create(**request | fields, extra_body=body)


@pytest.fixture
def text(server, shared):
    return shared("text", lambda: nullcontext(ask(server).choices[0].message.content))


def counts(usage):
    details = usage.completion_tokens_details
    return details.accepted_prediction_tokens, details.rejected_prediction_tokens


def counter(server, name, **labels):
    samples = [s for f in text_string_to_metric_families(server.metrics()) for s in f.samples]
    named = [s for s in samples if s.name == f"ascend_spec:{name}_total"]
    return sum(s.value for s in named if labels.items() <= s.labels.items())


def test_a_string_or_its_parts_draft_the_reply(server, text):
    parts = [{"type": "text", "text": part} for part in (text[:50], text[50:])]
    for prediction in (content(text), content(parts)):
        before = counter(server, "accepted_drafts", source="prediction")
        answer = ask(server, prediction=prediction)
        accepted, rejected = counts(answer.usage)
        assert answer.choices[0].message.content == text
        assert accepted > MOST_OF_THE_REPLY and rejected == 0
        assert counter(server, "accepted_drafts", source="prediction") == before + accepted


def test_a_stream_ends_with_the_counts(server, text):
    words = text.split(" ")
    edited = " ".join([*words[:40], "-", *words[45:]])
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = ask(server, prediction=content(edited), **options)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    accepted, rejected = counts(last.usage)
    assert accepted > MOST_OF_THE_REPLY and rejected > 0


def test_several_choices_and_a_stop_string_are_counted(server, text):
    stop = " ".join(text.split(" ")[60:64])
    answer = ask(server, prediction=content(text), stop=stop, n=2)
    assert answer.choices[0].message.content == text[: text.index(stop)]
    assert counts(answer.usage)[0] > MOST_OF_THE_REPLY


@pytest.mark.parametrize("length", [2, 8, 16, 17, 20])
def test_drafts_past_a_stop_string_are_not_counted(shared, length):
    spec = {"method": "suffix", "num_speculative_tokens": 15, "adaptive_length": False}
    engine = shared("fixed", lambda: Engine(tiny("small-vocabulary"), spec, enforce_eager=True))
    draws = {"allowed_token_ids": WORDS, "temperature": 2, "seed": 1, "max_tokens": 24}
    (reply,) = engine.generate([[7]], **draws).tokens
    stop = {"stop": tokenizer().decode(reply[:length]), "extra_args": {"prediction": reply}}
    (choice,) = engine.generate([[7]], **draws, **stop).outputs[0].outputs
    metrics, steps = choice.spec_decode_metrics, 1 + math.ceil((length - 1) / 16)
    assert len(choice.token_ids) == length and metrics.rejected_prediction_tokens == 0
    assert metrics.accepted_prediction_tokens == metrics.num_draft_tokens == length - steps
    assert (
        sum(accepted * count for accepted, count in enumerate(metrics.histogram)) == length - steps
    )


ROUTES = {
    "chat/completions": {"messages": [{"role": "user", "content": "a"}], "max_tokens": 60},
    "chat/completions/batch": {"messages": [[{"role": "user", "content": "a"}]], "max_tokens": 60},
    "completions": {"prompt": "a", "max_tokens": 60},
    "responses": {"input": "a", "max_output_tokens": 60},
    "messages": {"messages": [{"role": "user", "content": "a"}], "max_tokens": 60},
}
FORMS = {
    "a field": lambda prediction: {"prediction": prediction},
    "vllm_xargs": lambda prediction: {"vllm_xargs": {"prediction": prediction}},
}


def reply_on(server, route, **fields):
    request = {"model": "m", "temperature": 0, "cache_salt": uuid4().hex} | ROUTES[route]
    return server.post(f"/v1/{route}", request | fields)


@pytest.mark.parametrize("shape", [str, content], ids=["text", "OpenAI's object"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("route", ROUTES)
def test_it_drafts_on_every_route_in_either_form(server, text, route, form, shape):
    before = counter(server, "drafts", source="prediction")
    assert reply_on(server, route, **FORMS[form](shape(text))).ok
    assert counter(server, "drafts", source="prediction") > before


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("route", ROUTES)
def test_on_every_route_a_bad_one_gets_one_message_before_any_stream(server, route, form):
    stream = {"stream": "batch" not in route}
    for prediction, words in ((content([1]), "malformed"), (content(" a" * 513), "513 tokens")):
        answer = reply_on(server, route, **FORMS[form](prediction), **stream)
        assert answer.status_code == 400 and answer.text.count(words) == 1, answer.text


def test_a_completion_has_the_counts_too(server):
    request = {"model": "m", "prompt": ["a", "a"], "max_tokens": 80, "temperature": 2, "seed": 1}
    create, body = server.client.completions.create, {"allowed_token_ids": WORDS}
    body["prediction"] = create(**request, extra_body=body).choices[0].text
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    whole = create(**request, extra_body=body)
    *_, last_chunk = create(**request, **streamed, extra_body=body)
    assert counts(whole.usage) == counts(last_chunk.usage)
    assert counts(whole.usage)[0] > 2 * MOST_OF_THE_REPLY


def test_a_second_user_with_the_same_question_gains_nothing_from_the_first(server):
    """Each sends a dummy prediction, to be given the counts."""
    unsalted = {"prediction": content("-"), "seed": 2, "max_tokens": 12}
    first, second = (ask(server, **unsalted, extra_body={"cache_salt": None}) for _ in range(2))
    assert first.choices[0].message.content == second.choices[0].message.content
    figures = [each.metrics["speculative_decoding"] for each in (first, second)]
    assert [each["num_accepted_draft_tokens"] for each in figures] == [0, 0]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("prediction", "words"),
    [
        (content(" a" * 513), "513 tokens, but the limit is 512 tokens"),
        (content("a" * 10**6), "1,000,000 characters, but the limit is 512 tokens"),
        ({"type": "file", "content": "a"}, "malformed"),
        ({"type": "content"}, "malformed"),
        (content([{"type": "image_url", "image_url": "a"}]), "malformed"),
        (content([1, 2]), "malformed"),
        ([3, 512], "token id 512"),
        ([True], "malformed"),
    ],
)
def test_a_bad_one_gets_a_400_that_names_the_cause(server, prediction, words, stream):
    request = {"messages": [{"role": "user", "content": "a"}], "prediction": prediction}
    answer = server.post("/v1/chat/completions", request | {"stream": stream})
    assert answer.status_code == 400 and words in answer.json()["error"]["message"]


def test_text_as_users_paste_it_still_drafts(server, text):
    pasted = "\ufeff\ud800" + text + "\r\n"
    request = {"messages": [{"role": "user", "content": "a"}], "prediction": content(pasted)}
    request |= {"allowed_token_ids": WORDS, "temperature": 2, "seed": 1, "max_tokens": 80}
    answer = server.post("/v1/chat/completions", request | {"cache_salt": "pasted"}).json()
    details = answer["usage"]["completion_tokens_details"]
    assert details["accepted_prediction_tokens"] > MOST_OF_THE_REPLY


@pytest.mark.parametrize(
    ("reason", "fields"),
    [
        ("opted_out", {"extra_body": {"vllm_xargs": {"num_speculative_tokens": 0}}}),
        ("empty", {"prediction": content("")}),
    ],
)
def test_the_log_and_the_metrics_say_why_one_is_not_used(server, text, reason, fields):
    before = counter(server, "unused_predictions", reason=reason)
    assert counts(ask(server, **{"prediction": content(text)} | fields).usage) == (0, 0)
    assert counter(server, "unused_predictions", reason=reason) == before + 1
    assert "A request's prediction is not used" in server.log


@pytest.mark.slow
def test_a_server_that_does_not_speculate_says_so_and_refuses_none():
    with serving(tiny("small-vocabulary"), "--enforce-eager") as server:
        for prediction in (content("a"), {"type": "other"}):
            assert counts(ask(server, prediction=prediction).usage) == (0, 0)
        assert counter(server, "unused_predictions", reason="speculation_off") == 2
        assert "not used: speculation is off" in server.log
