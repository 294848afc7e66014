"""No request can end the server."""

import json
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from tests.support import inside, references, tiny_heads
from tests.support.checkpoints import tiny
from tests.support.engines import WITHOUT_REHEARSAL, Engine, EngineError
from tests.support.forking import user_environment
from tests.support.fuzz import Fuzzer
from tests.support.servers import serving

pytestmark = pytest.mark.xdist_group("serving")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"logit_bias": dict.fromkeys(range(1025), 1)}, "limit is 1,024"),
        ({"allowed_token_ids": [3] * 2000}, "limit is 1,024"),
        ({"vllm_xargs": {"num_speculative_tokens": "many"}}, "whole number"),
        ({"top_k": 2**64}, "top_k"),
        ({"repetition_detection": {"max_pattern_size": 1, "min_count": 2**64}}, "min_count"),
    ],
)
def test_a_request_past_a_limit_gets_a_400_that_names_it(server, fields, words, stream):
    for route, text in (("completions", "prompt"), ("chat/completions", "messages")):
        prompt = {"prompt": "a", "messages": [{"role": "user", "content": "a"}]}[text]
        answer = server.post(f"/v1/{route}", {text: prompt, "stream": stream} | fields)
        assert answer.status_code == 400 and words in answer.text


def test_the_models_own_stop_token_counts_towards_the_limit(server):
    def ask(count):
        fields = {"stop_token_ids": list(range(10, 10 + count)), "min_tokens": 1}
        return server.post("/v1/completions", {"prompt": "a", "max_tokens": 2} | fields)

    assert ask(127).ok and "limit is 128" in ask(128).text and server.is_up()
    assert server.post("/v1/completions", {"prompt": "a", "allowed_token_ids": [3] * 1024}).ok


def test_from_python_a_number_too_large_for_the_worker_ends_no_engine():
    with Engine(tiny("small-vocabulary"), enforce_eager=True) as engine:
        for name, number in (("max_tokens", 2**31), ("seed", 2**63)):
            with pytest.raises(EngineError, match=f"{name} is out of range"):
                engine.generate([[3]], **{name: number})
        assert engine.generate([[3]], max_tokens=1, seed=2**63 - 1, top_k=2**63).tokens


def test_our_limits_are_the_workers():
    from vllm.v1.worker.gpu.sample import logit_bias

    from vllm_ascend_spec.speculation.frontend import requests

    assert {name: value for name, value in vars(logit_bias).items() if name.startswith("MAX_")} == {
        "MAX_NUM_ALLOWED_TOKEN_IDS": requests.MAX_ALLOWED_TOKENS,
        "MAX_NUM_LOGIT_BIAS_TOKENS": requests.MAX_BIASED_TOKENS,
        "MAX_NUM_STOP_TOKEN_IDS": requests.MAX_STOP_TOKENS,
    }


def outcome(server, route, request):
    """The status, or that of an error inside the stream, and its message."""
    answer = server.post(route, request)
    error = re.search(r'^(?:data: )?(\{"error".*)', answer.text, re.MULTILINE)
    error = json.loads(error[1])["error"] if error else {}
    return error.get("code", answer.status_code), error.get("message", "")


def is_documented(request, message):
    """Whether it is one of the errors that docs/requests.md lists as vLLM's own."""
    if not message:
        return "\\ud800" in json.dumps(request)
    has_grammar = request.keys() & {"structured_outputs", "response_format", "tools"}
    narrowed = request.keys() & {"allowed_token_ids", "bad_words", "stop_token_ids"}
    return message == "Internal server error" and has_grammar and narrowed


@pytest.mark.parametrize("count", [150, pytest.param(600, marks=pytest.mark.slow)])
def test_a_fuzz_ends_nothing_and_changes_no_neighbours_reply(server, count):
    fuzz(server, count, seed=0)


@pytest.mark.slow
def test_a_long_fuzz_ends_nothing_on_the_cpus_own_kernels_with_sampled_drafts():
    spec = {"model": tiny("small-vocabulary"), "num_speculative_tokens": 5}
    flag = f"--speculative-config={json.dumps(spec | {'draft_sample_method': 'probabilistic'})}"
    with serving(spec["model"], flag, **WITHOUT_REHEARSAL) as server:
        fuzz(server, 2000, seed=1)


def fuzz(server, count, seed):
    fuzzer = Fuzzer(server.get("/openapi.json").json(), seed)
    drawn, prompt, done = [fuzzer.request() for _ in range(count)], [3, 4, 5, 6] * 5, Event()

    def neighbours_replies():
        request = {"prompt": prompt, "temperature": 0, "max_tokens": 48, "ignore_eos": True}
        while not done.is_set():
            answer = server.post("/v1/completions", request | {"return_token_ids": True})
            yield answer.json()["choices"][0]["token_ids"]

    with ThreadPoolExecutor(5) as pool:
        neighbour = pool.submit(list, neighbours_replies())
        try:
            outcomes = list(pool.map(lambda each: outcome(server, *each), drawn))
        finally:
            done.set()
    statuses = Counter(status for status, _ in outcomes)
    print(f"{dict(statuses)}, beside {len(neighbour.result())} replies")
    assert server.is_up() and statuses[200] > count / 4 < statuses[400]
    (expected,) = references.greedy(tiny("small-vocabulary"), [prompt], 48)
    assert neighbour.result() and all(reply == expected for reply in neighbour.result())
    undocumented = [
        f"{status} {message!r}: { {name: repr(value)[:80] for name, value in request.items()} }"
        for (_, request), (status, message) in zip(drawn, outcomes, strict=True)
        if status >= 500 and not is_documented(request, message)
    ]
    assert not undocumented, "\n".join(undocumented)


@pytest.mark.slow
def test_a_process_that_is_handed_its_config_checks_requests_too(tmp_path):
    """As under Ray Serve, where one process builds the config and another serves."""
    build = """
import pickle, sys, vllm
config = vllm.AsyncEngineArgs(sys.argv[1], enforce_eager=True).create_engine_config()
pickle.dump(config, open(sys.argv[2], "wb"))
"""
    serve = """
import asyncio, pickle, sys, pytest, vllm
from vllm.v1.engine.async_llm import AsyncLLM

async def main():
    engine = AsyncLLM.from_vllm_config(pickle.load(open(sys.argv[2], "rb")))
    params = vllm.SamplingParams(allowed_token_ids=[3] * 1025)
    with pytest.raises(Exception, match="limit is 1,024"):
        await anext(engine.generate("a", params, "one"))
    engine.shutdown()

asyncio.run(main())
"""
    for script in (build, serve):
        command = [sys.executable, "-c", script, tiny("small-vocabulary"), tmp_path / "config"]
        subprocess.run(command, env=user_environment(**WITHOUT_REHEARSAL), check=True)


def test_a_prediction_that_no_front_end_of_ours_has_read_ends_no_engine():
    def past_the_checks(llm):
        engine, prompt = llm.llm_engine, {"type": "token", "prompt_token_ids": [3] * 8}
        request = engine.input_processor.process_inputs(
            "raw", prompt, inside.SamplingParams(max_tokens=3, ignore_eos=True), ("generate",)
        )
        request.sampling_params.extra_args = {"prediction": "text"}
        engine.engine_core.add_request(request)
        outputs = []
        while not any(output.finished for output in outputs):
            outputs += engine.engine_core.get_output().outputs
        return sum(len(output.new_token_ids) for output in outputs)

    with Engine(tiny("small-vocabulary"), tiny_heads.spec("ngram"), enforce_eager=True) as engine:
        assert engine.run(past_the_checks) == 3
