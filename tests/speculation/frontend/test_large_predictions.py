"""No request's prediction can take the server's memory, or its event loop."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil
import pytest
import requests

from tests.support.checkpoints import tiny
from tests.support.engines import WITHOUT_REHEARSAL
from tests.support.servers import BIN, free_port, running
from vllm_ascend_spec.speculation.frontend.predictions import MAX_TOKENS_OVER_ALL_CHOICES
from vllm_ascend_spec.speculation.lookup.predicted_tokens import MAX_PREDICTED_TOKENS

LONGEST = " a" * MAX_PREDICTED_TOKENS
MAX_CHOICES = MAX_TOKENS_OVER_ALL_CHOICES // MAX_PREDICTED_TOKENS
MAX_N, MAX_PROMPTS = 16_384, 1024  # vLLM's own limits
CHAT = {"messages": [{"role": "user", "content": "a"}]}
MAX_GROWTH, LONGEST_WAIT = 300 * 2**20, 120  # bytes and seconds. Both are far from what it takes


async def counting_work(request, call_next):
    """vLLM's `--middleware`, in the server. `GET /work` tells what was done since the last one."""
    from fastapi.responses import JSONResponse

    state = request.app.state
    if not hasattr(state, "work"):
        state.work = []
        _note_tokenizing_and_sending(state.engine_client, state.work)
    if request.url.path != "/work":
        return await call_next(request)
    work, state.work[:] = list(state.work), []
    return JSONResponse(work)


def _note_tokenizing_and_sending(engine, work):
    from vllm_ascend_spec.speculation.frontend import predictions

    loop_thread, tokenize = threading.current_thread(), predictions._tokenize
    encoder = engine.engine_core.encoder
    encode = encoder.encode

    class Tokenizer:
        def __init__(self, own):
            self.own = own

        def encode(self, text, **options):
            on_the_loop = threading.current_thread() is loop_thread
            work.append(["on the loop" if on_the_loop else "tokenized", len(text.encode())])
            return self.own.encode(text, **options)

    def sending(message):
        buffers = encode(message)
        work.append(["sent", sum(map(len, buffers))])
        return buffers

    predictions._tokenize = lambda text, own, most: tokenize(text, Tokenizer(own), most)
    encoder.encode = sending


@contextmanager
def _server():
    port, spec = free_port(), {"method": "suffix", "num_speculative_tokens": 15}
    context = {"max_position_embeddings": 40_960}
    command = [BIN / "vllm", "serve", tiny("small-vocabulary"), "--host=127.0.0.1"]
    command += [f"--port={port}", f"--speculative-config={json.dumps(spec)}", "--enforce-eager"]
    command += [f"--hf-overrides={json.dumps(context)}", f"--middleware={__name__}.counting_work"]
    command += ["--num-gpu-blocks-override=1000"]
    with running(command, port, forked=True, **WITHOUT_REHEARSAL) as server:
        yield server


@pytest.fixture
def large(shared):
    return shared("large predictions", _server)


def measured(server, route, request):
    """The answer, and the sizes of each kind of work. It must come within the caps on memory and
    time, while /health answers."""
    front_end = psutil.Process(server.process.pid)
    processes = [front_end, *front_end.children(recursive=True)]

    def memory():
        return sum(process.memory_info().rss for process in processes)

    server.get("/work")
    before, deadline = memory(), time.monotonic() + LONGEST_WAIT
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(server.post, route, {"max_tokens": 2} | request)
        while True:
            assert requests.get(f"{server.url}/health", timeout=LONGEST_WAIT).ok
            assert memory() - before < MAX_GROWTH and time.monotonic() < deadline
            if answer.done():
                break
            time.sleep(0.05)
    work = {"tokenized": [], "on the loop": [], "sent": []}
    for kind, size in server.get("/work").json():
        work[kind].append(size)
    assert not work.pop("on the loop")
    return answer.result(), work


def completions(prompts, n, prediction):
    return "/v1/completions", {"prompt": ["a"] * prompts, "n": n, "prediction": prediction}


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("/v1/chat/completions", CHAT | {"n": MAX_CHOICES, "prediction": LONGEST}),
        (
            "/v1/completions",
            {"prompt": ["a"] * MAX_CHOICES, "vllm_xargs": {"prediction": LONGEST}},
        ),
        completions(16, MAX_CHOICES // 16, LONGEST),
        (
            "/v1/chat/completions/batch",
            {"messages": [CHAT["messages"]] * MAX_CHOICES, "prediction": LONGEST},
        ),
    ],
    ids=["n", "prompts", "both", "a batch of chats"],
)
def test_the_longest_for_the_most_choices_is_tokenized_once_and_sent_packed(large, route, fields):
    answer, work = measured(large, route, fields)
    assert answer.ok and len(answer.json()["choices"]) == MAX_CHOICES
    assert work["tokenized"] == [len(LONGEST)]
    assert 4 <= sum(work["sent"]) / MAX_TOKENS_OVER_ALL_CHOICES < 4.1


@pytest.mark.parametrize(
    ("prompts", "n"), [(MAX_PROMPTS, 1), pytest.param(1, MAX_N, marks=pytest.mark.slow)]
)
def test_a_shorter_one_for_as_many_choices_as_vllm_takes_is_tokenized_once(large, prompts, n):
    text = " a" * (MAX_TOKENS_OVER_ALL_CHOICES // (prompts * n))
    answer, work = measured(large, *completions(prompts, n, text))
    assert answer.ok and len(answer.json()["choices"]) == prompts * n
    assert work["tokenized"] == [len(text)] and sum(work["sent"]) < 6 * MAX_TOKENS_OVER_ALL_CHOICES


@pytest.mark.parametrize(("prompts", "n"), [(1, 3000), (MAX_CHOICES + 1, 1), (MAX_PROMPTS, MAX_N)])
def test_more_choices_get_a_400_before_any_is_sent(large, prompts, n):
    answer, work = measured(large, *completions(prompts, n, LONGEST))
    assert answer.status_code == 400 and f"at most {MAX_CHOICES} choices" in answer.text
    assert work == {"tokenized": [len(LONGEST)], "sent": []}


@pytest.mark.parametrize(
    ("route", "fields"),
    [("/v1/chat/completions", CHAT), ("/v1/completions", {"prompt": ["a"] * 4})],
)
@pytest.mark.parametrize("where", ["prediction", "vllm_xargs"])
def test_a_text_of_far_too_many_tokens_is_refused_after_a_few_pieces(large, route, fields, where):
    text = "\N{GRINNING FACE}" * 2**20
    given = {where: text if where == "prediction" else {"prediction": text}}
    answer, work = measured(large, route, fields | given)
    assert answer.status_code == 400 and "the limit is 32,768 tokens" in answer.text
    assert sum(work["tokenized"]) <= len(text.encode()) / 16 and not work["sent"]
