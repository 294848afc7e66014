"""A prefill server and a decode server on the loopback interface, with real Mooncake over TCP."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support import methods, published, references, split, tiny_heads
from tests.support.checkpoints import smol, tiny
from tests.support.engines import NO_TIMING, WITHOUT_REHEARSAL
from tests.support.forking import user_environment
from tests.support.prompts import EIGHT
from tests.support.servers import BIN, free_port, running

slow = pytest.mark.slow
COUNT = 24
BODY = {"model": "m", "temperature": 0, "max_tokens": COUNT, "ignore_eos": True}
BODY["return_token_ids"] = True
TINY_PROMPTS = [[(7 * place + size) % 509 for place in range(size)] for size in (20, 128, 200)]
FEW_GRAPHS = '--compilation-config={"decode_cudagraph_capture_request_sizes": [4]}'
RECEIVED = "vllm:external_prefix_cache_hits_total"
COUNTERS = [f"vllm:spec_decode_num_{name}_tokens_total" for name in ("accepted", "draft")]


def flags(spec):
    return [f"--speculative-config={json.dumps(spec)}", "--max-num-seqs=4", FEW_GRAPHS]


def tokens_of(response):
    assert response.ok, response.text
    return response.json()["choices"][0]["token_ids"]


def measured(server, ask, prompts):
    """Returns the replies, and how many tokens were accepted, drafted and received for them."""
    names = [*COUNTERS, RECEIVED]
    before = [split.total(server, name) for name in names]
    replies = [tokens_of(ask(BODY | {"prompt": prompt})) for prompt in prompts]
    return replies, *(split.total(server, n) - was for n, was in zip(names, before, strict=True))


def on_smollm2(method):
    prompts = [references.tokenizer().encode(p) if isinstance(p, str) else p for p in EIGHT[:3]]
    return smol("135M"), methods.spec(method), prompts, WITHOUT_REHEARSAL


CASES = {
    "mtp": lambda: (published.target("deepseek-v3"), tiny_heads.spec("mtp"), TINY_PROMPTS, {}),
    "eagle3": lambda: on_smollm2("eagle3"),
    "draft_model": lambda: on_smollm2("draft_model"),
}


@pytest.mark.parametrize("method", ["mtp", "eagle3", pytest.param("draft_model", marks=slow)])
def test_two_servers_give_one_engines_tokens_and_its_acceptance(method):
    model, spec, prompts, env = CASES[method]()
    with split.servers(model, *flags(spec), **env, **NO_TIMING) as nodes:
        replies, accepted, drafted, received = measured(nodes.decode, nodes.complete, prompts)

        def on_one_engine(body):  # The salt keeps it from the blocks that have just arrived.
            return nodes.decode.post("/v1/completions", body | {"cache_salt": "alone"})

        wanted = measured(nodes.decode, on_one_engine, prompts)
        split.eventually(lambda: not split.total(nodes.prefill, "vllm:kv_cache_usage_perc"))
    print(f"{method}: {accepted:.0f} of {drafted:.0f} draft tokens accepted")
    assert replies == [references.greedy(model, [prompt], COUNT)[0] for prompt in prompts]
    assert (replies, accepted, drafted, 0) == wanted
    assert accepted and received == sum(map(len, prompts))


@pytest.mark.parametrize("policy", ["fail", pytest.param("recompute", marks=slow)])
def test_a_prefill_server_that_is_killed_in_mid_transfer(policy):
    model, body = tiny("small-vocabulary"), BODY | {"prompt": TINY_PROMPTS[2]}
    (wanted,) = references.greedy(model, TINY_PROMPTS[2:], COUNT)
    extension = "--worker-extension-cls=tests.support.dying_prefill.DiesWhileSending"
    options = {"prefill": [extension], "transfer": {"kv_load_failure_policy": policy}}
    env = NO_TIMING | {"VLLM_SERVER_DEV_MODE": "1"}
    with split.servers(model, *flags(tiny_heads.spec("draft_model")), **options, **env) as nodes:
        tokens_of(nodes.complete(BODY | {"prompt": TINY_PROMPTS[0]}))
        assert nodes.prefill.post("/collective_rpc", {"method": "die_while_sending"}).ok
        first, second = nodes.route.params()
        one_token = {"kv_transfer_params": first, "max_tokens": 1}
        assert nodes.prefill.post("/v1/completions", body | one_token).ok
        response = nodes.decode.post("/v1/completions", body | {"kv_transfer_params": second})
        assert "Half of the ranges are sent." in nodes.prefill.log
        if policy == "fail":
            assert response.status_code == 500
        else:
            assert tokens_of(response) == wanted
        split.eventually(lambda: not nodes.prefill.is_up())
        # None of the half-written blocks has become a cached prefix.
        replies, accepted, drafted, _ = measured(
            nodes.decode, lambda body: nodes.decode.post("/v1/completions", body), TINY_PROMPTS[2:]
        )
        assert replies == [wanted] and accepted == drafted
        split.eventually(lambda: not split.total(nodes.decode, "vllm:kv_cache_usage_perc"))
        # vLLM resets the prefix cache only if no block at all is held.
        assert nodes.decode.post("/reset_prefix_cache", {}).json() == {"success": True}


@slow
@pytest.mark.parametrize(
    "parallel",
    [["--data-parallel-size=1", "--data-parallel-rank=0"], ["--data-parallel-size=2"]],
    ids=["one rank", "two"],
)
def test_a_decode_servers_steps_are_on_graphs_while_requests_keep_arriving(parallel):
    model, spec, _, _ = CASES["mtp"]()
    prompts = [[(3 * place + n) % 509 for place in range(5 + 7 * n)] for n in range(24)]
    extension = "--worker-extension-cls=tests.support.split.CountsSteps"
    env = NO_TIMING | {"VLLM_SERVER_DEV_MODE": "1"}
    with split.servers(model, *flags(spec), decode=[extension, *parallel], **env) as nodes:
        nodes.decode.post("/collective_rpc", {"method": "count_steps"})
        with ThreadPoolExecutor(4) as pool:
            bodies = [BODY | {"prompt": prompt} for prompt in prompts]
            replies = list(map(tokens_of, pool.map(nodes.complete, bodies)))
        answer = nodes.decode.post("/collective_rpc", {"method": "counted_steps"}).json()
    steps = answer["results"][0]
    print(steps)
    assert replies == [references.greedy(model, [prompt], COUNT)[0] for prompt in prompts]
    assert steps["joined a batch"] >= 3 and steps["on graphs"] >= 0.95 * steps["steps"], steps


def test_the_manuals_commands():
    split.needs_mooncake()
    page = Path(__file__).parents[3] / "docs/prefill-decode.md"
    ports = {number: str(free_port()) for number in ("8100", "8200", "8998")}
    text = re.sub("|".join(ports), lambda match: ports[match[0]], page.read_text())
    prefill, decode, request = re.findall(r"```sh\n(.*?)\n```", text, re.DOTALL)
    env = {"MODEL": published.target("deepseek-v3"), "MC_TCP_BIND_ADDRESS": "127.0.0.1"}
    env |= WITHOUT_REHEARSAL

    def server(command, port):
        command = f"{command.replace('vllm serve', f'{BIN}/vllm serve')} --host 127.0.0.1"
        return running(["sh", "-c", command], ports[port], **env)

    with server(prefill, "8100"), server(decode, "8200") as node:
        printed = subprocess.check_output(["sh", "-ec", request], env=user_environment())
        reply = json.loads(printed)
        assert split.total(node, RECEIVED) == reply["usage"]["prompt_tokens"]
        assert split.total(node, "vllm:spec_decode_num_drafts_total")
        body = {"prompt": "The harbour at night", "max_tokens": 32, "temperature": 0}
        alone = node.post("/v1/completions", body).json()
    assert reply["choices"][0]["text"] == alone["choices"][0]["text"]
