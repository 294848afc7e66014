"""`vllm serve` over HTTP, set up by SageMaker's one variable alone."""

import json

import openai
import pytest

from tests.support import references
from tests.support.checkpoints import smol
from tests.support.engines import WITHOUT_REHEARSAL
from tests.support.prompts import EIGHT
from tests.support.servers import free_port, serving
from vllm_ascend_spec.tools.main import main

pytestmark = pytest.mark.slow
QUESTION = [{"role": "user", "content": "What is a cat?"}]


@pytest.fixture(scope="module")
def server():
    blocks = "--num-gpu-blocks-override=20"
    with serving(
        smol("360M"), blocks, OPTION_SPECULATIVE_DRAFT_MODEL=smol("135M"), **WITHOUT_REHEARSAL
    ) as server:
        yield server


def test_status_fails_until_drafts_are_accepted(server, capsys):
    assert main(["status", server.url]) == 1
    assert "nothing has been decoded yet" in capsys.readouterr().out
    request = {"model": "m", "prompt": EIGHT[0], "temperature": 0, "max_tokens": 32}
    reply = server.client.completions.create(**request).choices[0].text
    assert reply == references.tokenizer().decode(references.greedy(smol("360M"), EIGHT[:1], 32)[0])
    assert main(["status", f"{server.url}/v1/", "--json"]) == 0
    status = json.loads(capsys.readouterr().out)
    assert (status["method"], status["max_draft_length"]) == ("draft_model", 5)
    assert status["accepted_tokens"] > 0 and status["estimated_speedup"] > 0
    assert "method draft_model; up to 5 draft tokens a step; fused C++" in server.log


def test_a_stream_gives_the_whole_replys_text_logprobs_and_usage(server):
    request = {"model": "m", "messages": QUESTION, "temperature": 0, "max_tokens": 12}
    create = server.client.chat.completions.create
    whole = create(**request, logprobs=True)
    *chunks, last = create(
        **request, logprobs=True, stream=True, stream_options={"include_usage": True}
    )
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(c.delta.content or "" for c in choices) == whole.choices[0].message.content
    assert sum(len(c.logprobs.content) for c in choices if c.logprobs) == 12
    assert last.usage.completion_tokens == whole.usage.completion_tokens == 12


def test_a_request_opts_out_and_a_bad_cap_is_a_400(server):
    def ask(cap):
        body = {"vllm_xargs": {"num_speculative_tokens": cap}, "ignore_eos": True}
        server.client.completions.create(model="m", prompt="Hi", max_tokens=5, extra_body=body)

    ask(0)
    assert server.status()["undrafted"]["opted_out"] == 4
    for cap in ("many", -1, 1.5):
        with pytest.raises(openai.BadRequestError, match="whole number"):
            ask(cap)


def test_status_names_an_address_that_does_not_answer(capsys):
    assert main(["status", f"127.0.0.1:{free_port()}"]) == 2
    assert "does not answer" in capsys.readouterr().err
