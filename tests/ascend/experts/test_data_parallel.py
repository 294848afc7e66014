"""Data-parallel ranks that share experts, through `vllm serve`: any one could hang the other."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import published, references
from tests.support.checkpoints import tiny
from tests.support.servers import serving
from tools.fetch_models import fetch

slow = pytest.mark.slow
SPLIT = "--enable-expert-parallel"
# At a fixed length, so that the counts do not depend on how long steps take.
SUFFIX = {"method": "suffix", "num_speculative_tokens": 3, "adaptive_length": False}
SUFFIX |= {"share_replies": True}  # It drafts from the first replies, which have no salt.
PROMPTS = [[3, 4, 5, 6] * 5, [9, 8, 7], list(range(20, 170))]
TOKENS = 24
ONE_GRAPH_SIZE = "-cc.decode_cudagraph_capture_request_sizes=[4]"


def on_two_ranks(model, spec, *flags):
    flags = ["--data-parallel-size=2", "--api-server-count=1", "--max-num-seqs=4", *flags]
    flags += ["--num-gpu-blocks-override=20", "--max-num-batched-tokens=128"]
    flags += [f"--speculative-config={json.dumps(spec)}"] if spec else []
    flags += ["--worker-extension-cls=tests.support.worker_extension.Extension"]
    return serving(model, *flags, VLLM_SERVER_DEV_MODE="1")


def reply(server, rank, prompt, cap=None):
    body = {"ignore_eos": True, "return_token_ids": True}
    body |= {} if cap is None else {"vllm_xargs": {"num_speculative_tokens": cap}}
    request = {"model": "m", "prompt": prompt, "max_tokens": TOKENS, "temperature": 0}
    request |= {"extra_headers": {"X-data-parallel-rank": str(rank)}, "timeout": 300}
    return server.client.completions.create(**request, extra_body=body).choices[0].token_ids


def by_rank(server, counter):
    families = text_string_to_metric_families(server.metrics())
    samples = [sample for family in families for sample in family.samples]
    return [s.value for s in samples if s.name == f"vllm:spec_decode_num_{counter}_tokens_total"]


def counted(server, model, requests, counter="accepted"):
    """Sends them all at once, as (rank, prompt, cap). Gives how far each rank's counter rose."""
    before = by_rank(server, counter)
    with ThreadPoolExecutor(len(requests)) as pool:
        replies = list(pool.map(lambda request: reply(server, *request), requests))
    assert replies == [references.greedy(model, [each[1]], TOKENS)[0] for each in requests]
    return [new - old for new, old in zip(by_rank(server, counter), before, strict=True)]


def ask_workers(server, method):
    """Rank 0 answers."""
    return server.post("/collective_rpc", {"method": method}).json()["results"][0]


def check_every_mix_of_ranks(server, model, on_graphs=True):
    for rank in (0, 1):  # the other is idle. Suffix decoding learns the replies here
        counted(server, model, [(rank, prompt, None) for prompt in PROMPTS])
    assert counted(server, model, [(0, prompt, 0) for prompt in PROMPTS], "draft") == [0, 0]
    for drafting in (0, 1):
        opted_out = [(1 - drafting, prompt, 0) for prompt in PROMPTS]
        accepted = counted(server, model, [*opted_out, (drafting, PROMPTS[0], None)])
        assert accepted[drafting] > 0 == accepted[1 - drafting]
    assert all(counted(server, model, [(0, PROMPTS[0], 1), (1, PROMPTS[2], None)]))
    graphs, launches, waits = np.array(ask_workers(server, "take_step_counts")["steps"]).T
    assert not waits.any()
    if on_graphs:  # but for the steps in which a rank prefills, or takes in a finished reply
        assert (graphs == 4).sum() > 20 and np.percentile(launches[graphs == 4], 75) <= 40


@pytest.mark.parametrize(
    "name",
    [
        "glm-4-moe",
        *(pytest.param(n, marks=pytest.mark.slow) for n in ("qwen3-moe", "mixtral", "minimax-m2")),
    ],
)
def test_each_family_gives_transformers_tokens_while_a_rank_is_idle_or_opts_out(name):
    # One family is enough to show that the ranks agree on a graph.
    graphs = [] if name == "qwen3-moe" else [ONE_GRAPH_SIZE]
    with on_two_ranks(tiny(name), SUFFIX, SPLIT, *graphs) as server:
        check_every_mix_of_ranks(server, tiny(name))


@slow
@pytest.mark.xdist_group("large models")
def test_granites_real_weights_give_transformers_tokens_on_two_ranks():
    granite = fetch("granite")
    for prompt in PROMPTS:  # The reference model would not fit in memory beside two ranks.
        references.greedy(granite, [prompt], TOKENS)
    with on_two_ranks(granite, SUFFIX, SPLIT, ONE_GRAPH_SIZE) as server:
        counted(server, granite, [(0, prompt, None) for prompt in PROMPTS])  # Rank 1 is idle.
        accepted = counted(server, granite, [(0, PROMPTS[2], None), (1, PROMPTS[1], 0)])
    assert accepted[0] > 0 == accepted[1]


@slow
@pytest.mark.parametrize(
    "flags",
    [
        pytest.param([], id="each expert split"),
        pytest.param([SPLIT, "--enforce-eager"], id="no graphs"),
        pytest.param([SPLIT, "--no-async-scheduling"], id="synchronous"),
        pytest.param([SPLIT, "--tensor-parallel-size=2"], id="four processes"),
    ],
)
def test_a_drafter_with_experts_of_its_own_drafts_in_every_mix_of_ranks(flags):
    spec = {"model": tiny("qwen3-moe"), "num_speculative_tokens": 3, "adaptive_length": False}
    with on_two_ranks(tiny("qwen3-moe"), spec, ONE_GRAPH_SIZE, *flags) as server:
        check_every_mix_of_ranks(server, tiny("qwen3-moe"), "--enforce-eager" not in flags)
        assert by_rank(server, "accepted") == by_rank(server, "draft")


@slow
@pytest.mark.parametrize("drafter", ["small-vocabulary", "mixtral"])
def test_the_tuner_gives_up_on_a_useless_drafter_while_the_other_rank_is_idle(drafter):
    target, spec = tiny("qwen3-moe"), {"model": tiny(drafter), "num_speculative_tokens": 3}
    with on_two_ranks(target, spec, SPLIT, ONE_GRAPH_SIZE) as server:
        assert "up to 3 draft tokens a step" in server.log
        for rank in (0, 1):
            drafted = [counted(server, target, [(rank, PROMPTS[0], None)], "draft") for _ in "1234"]
            at_the_ceiling = 2 * 3 * (TOKENS - 1)
            assert sum(each[rank] for each in drafted[2:]) < at_the_ceiling / 2
        counted(server, target, [(rank, prompt, None) for rank in (0, 1) for prompt in PROMPTS])


@slow
def test_a_grammar_holds_in_steps_whose_drafts_the_ranks_cut():
    def text(rank, cap):
        body = {"structured_outputs": {"regex": "(aaaab|cd){30}"}}
        body |= {"vllm_xargs": {"num_speculative_tokens": cap}}
        request = {"model": "m", "prompt": PROMPTS[0], "max_tokens": TOKENS, "temperature": 0}
        request |= {"extra_headers": {"X-data-parallel-rank": str(rank)}, "extra_body": body}
        return server.client.completions.create(**request).choices[0].text

    target, spec = tiny("qwen3-moe"), {"model": tiny("qwen3-moe"), "num_speculative_tokens": 3}
    with on_two_ranks(target, spec, SPLIT, ONE_GRAPH_SIZE) as server:
        wanted = text(0, 0)
        with ThreadPoolExecutor(2) as pool:
            for caps in ((3, 1), (1, 3), (3, 3)):
                assert list(pool.map(text, (0, 1), caps)) == [wanted] * 2
        assert all(by_rank(server, "draft"))


@slow
@pytest.mark.parametrize(
    ("name", "ways"),
    # With two ways of tensor parallelism, vLLM also splits each layer's tokens between them.
    [("glm-4.7", 1), ("deepseek-v3", 1), ("glm-5", 1), ("deepseek-v3", 2), ("glm-5", 2)],
)
def test_an_mtp_layer_gives_the_references_drafts_whichever_rank_sets_the_length(name, ways):
    target, spec = published.target(name), {"method": "mtp", "num_speculative_tokens": 3}
    flags = SPLIT, f"--tensor-parallel-size={ways}"
    with on_two_ranks(target, spec | {"adaptive_length": False}, *flags) as server:
        ask_workers(server, "record_drafts")
        for caps in ((3, 0), (1, 3), (2, 1), (1, 0)):
            requests = [(rank, PROMPTS[0], cap) for rank, cap in enumerate(caps)]
            counted(server, target, [*requests, (1, PROMPTS[2], caps[1])])
        counted(server, target, [(1, PROMPTS[1], None)])
        counted(server, target, [(1, PROMPTS[2], 0)])  # Each step has a single token.
        drafts = ask_workers(server, "take_drafts")["drafts"]
    text = PROMPTS[0] + references.greedy(target, PROMPTS[:1], TOKENS)[0]
    known = [(length, found) for length, found in drafts if length <= len(text)]
    assert {len(found) for _, found in known} == {1, 2, 3}
    for length, found in known:
        assert found == references.drafts(spec, text, length, target)[: len(found)]


@slow
def test_plain_decoding_gives_transformers_tokens_on_two_ranks():
    with on_two_ranks(tiny("granitemoe"), None, SPLIT) as server:
        for ranks in ([0], [0, 1, 1]):
            requests = [(rank, prompt, None) for rank, prompt in zip(ranks, PROMPTS, strict=False)]
            assert counted(server, tiny("granitemoe"), requests) == []
