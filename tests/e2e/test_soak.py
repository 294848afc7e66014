"""Mixed requests from 32 clients, on a KV cache that cannot hold them."""

import json
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import requests

from tests.support.checkpoints import tiny
from tests.support.servers import VLLM, serving

MALFORMED = [{"max_tokens": -1}, {"vllm_xargs": {"num_speculative_tokens": "x"}}, {"top_p": 7}]
MALFORMED += [{"prompt": [5] * 600}, {"prompt": [10**6]}]
FEATURES = [{}, {}, {"logprobs": 2}, {"repetition_penalty": 1.2}, {"stop": ["er"]}]
FEATURES += [{"vllm_xargs": {"num_speculative_tokens": cap}} for cap in (0, 2)]


def gauge(server, name):
    return float(re.search(rf"^vllm:{name}{{.*}} (\S+)", server.metrics(), re.MULTILINE)[1])


def resident_bytes(server):
    parent = psutil.Process(server.process.pid)
    return sum(each.memory_info().rss for each in [parent, *parent.children(recursive=True)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("adaptive", "count"), [(False, 2000), (True, 800)], ids=["fixed", "self-tuning"]
)
def test_a_long_load_changes_no_reply_and_leaks_no_block_and_no_memory(adaptive, count):
    rng = random.Random(0)
    greedy = [
        {"prompt": rng.choices(range(20, 512), k=rng.randint(105, 127)), "temperature": 0}
        | {"max_tokens": rng.randint(1, 30), **rng.choice(FEATURES)}
        for _ in range(60)
    ]
    spec = json.dumps(
        {"model": tiny("llama"), "num_speculative_tokens": 4, "adaptive_length": adaptive}
    )
    flags = f"--speculative-config={spec}", "--num-gpu-blocks-override=16"
    with serving(tiny("llama"), *flags, program=VLLM, ASCEND_SPEC_CONTRACTS="0") as server:

        def post(body):
            url, stream = f"{server.url}/v1/completions", body.get("stream", False)
            return requests.post(url, json=body, stream=stream, timeout=120)

        def text(body):
            response = post(body)
            assert response.status_code == 200, response.text
            return response.json()["choices"][0]["text"]

        solo = list(map(text, greedy))

        def client(number):
            own = random.Random(number)
            index, kind = own.randrange(len(greedy)), number % 20
            if kind < 2:
                with post(greedy[index] | {"stream": True, "max_tokens": 200}) as dropped:
                    assert dropped.status_code == 200 and next(dropped.iter_lines())
            elif kind == 2:
                assert post(greedy[index] | own.choice(MALFORMED)).status_code == 400
            elif kind < 8:
                text(greedy[index] | {"temperature": 1, "top_p": 0.9, "n": own.choice([1, 2])})
            else:
                assert text(greedy[index]) == solo[index]

        memory = []
        with ThreadPoolExecutor(32) as clients:
            for first in range(0, count, 400):
                list(clients.map(client, range(first, first + 400)))
                memory.append(resident_bytes(server) >> 20)
        while gauge(server, "num_requests_running"):
            time.sleep(0.2)
        preemptions = gauge(server, "num_preemptions_total")
        print(f"MiB: {memory}; preemptions: {preemptions}; {server.status()}")
        assert gauge(server, "kv_cache_usage_perc") == 0 and preemptions > 0
        assert memory[-1] < 1.03 * memory[0]
        assert server.status()["speculating"] and "Traceback" not in server.log
