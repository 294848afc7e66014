"""Two data-parallel ranks of vllm-ascend that share experts, through `vllm serve`.

Ranks step together, so the n-th step of one meets the n-th of the other. When a request arrives
depends on the clock, so the tests assert what holds for any order.
"""

import json
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support import file_connector, with_experts
from tests.support.step_log import LoggedStep
from tests.support.vendor_engine import (
    checkpoints,
    on_vllm_ascend,
    serving_on_vllm_ascend,
)

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("vllm-ascend's ranks")]
FAMILY, TOKENS = "deepseek", 24
SHORT, OTHER = ([48 + (seed * n + n * n) % 32 for n in range(5 + seed)] for seed in (0, 1))
LONG = [48 + n * n % 31 for n in range(140)]  # Its prefill takes two steps.
SEEDED = {"temperature": 1, "seed": 7}
GRAMMAR = {"structured_outputs": {"regex": "[A-Z]{40}"}}
# The ranks' tuners want different lengths in most steps.
LENGTHS = [[3, 1, 2, 0, 2, 1, 1], [1, 0, 3, 2, 2]]
IN_ONE_PROCESS, IN_WORKERS = (f"--distributed-executor-backend={name}" for name in ("uni", "mp"))


@dataclass
class Ask:
    rank: int
    prompt: list
    options: dict = None
    cap: int = None
    prediction: list = None

    @property
    def key(self):
        return str((self.prompt, self.options))


@dataclass
class Served:
    replies: list
    steps: list  # pairs, of rank 0's and rank 1's
    counts: dict  # how far each of vLLM's counters rose on each rank

    @property
    def decodes(self):
        """The steps that vllm-ascend alone runs in graphs."""
        return [pair for pair in self.steps if not any(step.prefills for step in pair)]

    def lengths(self, rank):
        real = (pair[rank] for pair in self.decodes if not pair[rank].is_dummy)
        return {rows - 1 for step in real for rows in step.rows}

    @property
    def stays_in_graphs(self):
        return all(step.is_all_in_graphs for pair in self.decodes for step in pair)


class Ranks:
    def __init__(self, server, folder, with_every_request):
        self.server, self._folder, self._extra = server, folder, with_every_request
        self._seen = 0

    def call(self, method, *args):
        args = [arg if isinstance(arg, str) else json.dumps(arg) for arg in args]
        answer = self.server.post("/collective_rpc", {"method": method, "args": args})
        answer.raise_for_status()
        return answer.json()["results"][0]

    def steer(self, ceiling):
        self.server.ask("PUT", "/v1/speculation", {"ceiling": ceiling}).raise_for_status()

    def _reply(self, ask, on_first_token=None):
        body = {"temperature": 0, "return_token_ids": True} | self._extra | (ask.options or {})
        ours = {"num_speculative_tokens": ask.cap, "prediction": ask.prediction}
        body["vllm_xargs"] = {key: value for key, value in ours.items() if value is not None}
        request = {"model": "m", "prompt": ask.prompt, "max_tokens": TOKENS, "stream": True}
        request |= {"extra_headers": {"X-data-parallel-rank": str(ask.rank)}, "timeout": 300}
        tokens = []
        for chunk in self.server.client.completions.create(**request, extra_body=body):
            if on_first_token and not tokens:
                on_first_token()
            tokens += chunk.choices[0].token_ids
        return tokens

    def _counts(self):
        counts = {}
        for family in text_string_to_metric_families(self.server.metrics()):
            for name in ("draft", "accepted"):
                if family.name == f"vllm:spec_decode_num_{name}_tokens":
                    counts[name] = [s.value for s in family.samples if s.name.endswith("_total")]
        return counts

    def serve(self, first, *later, meanwhile=None):
        """Sends the `later` requests, and calls `meanwhile`, once the first has got a token."""
        before, futures = self._counts(), []
        with ThreadPoolExecutor() as pool:

            def go_on():
                futures.extend(pool.submit(self._reply, ask) for ask in later)
                if meanwhile:
                    meanwhile()

            replies = [self._reply(first, go_on)] + [future.result() for future in futures]
        counts = {
            name: [new - old for new, old in zip(values, before[name], strict=True)]
            for name, values in self._counts().items()
        }
        self.call("write_steps", str(self._folder))
        logs = (json.loads((self._folder / rank).read_text()) for rank in "01")
        pairs = list(zip(*logs, strict=False))[self._seen :]
        self._seen += len(pairs)
        return Served(replies, [[LoggedStep(**step) for step in pair] for pair in pairs], counts)


@contextmanager
def two_ranks(
    spec,
    *flags,
    extension="Extension",
    with_every_request=None,
    steering=True,
    model=None,
    **options,
):
    flags = ["--no-enable-prefix-caching", *flags]  # Otherwise a repeated prompt is no prefill.
    flags += ["--data-parallel-size=2", "--enable-expert-parallel", "--api-server-count=1"]
    flags += ["--dp-sync-interval=2"]
    flags += [
        "-cc.cudagraph_mode=FULL_DECODE_ONLY",
        "-cc.decode_cudagraph_capture_request_sizes=[4]",
    ]
    flags += [f"--worker-extension-cls=tests.support.rank_extension.{extension}"]
    options["VLLM_SERVER_DEV_MODE"] = "1"
    if steering:
        options["ASCEND_SPEC_STEERING"] = "1"
    with (
        tempfile.TemporaryDirectory() as folder,
        serving_on_vllm_ascend(
            model or checkpoints.target(FAMILY), spec, *flags, **options
        ) as server,
    ):
        yield Ranks(server, Path(folder), with_every_request or {})


@pytest.fixture(scope="module")
def check():
    """Returns a function that serves requests, and holds the replies to vllm-ascend's alone."""
    asks = [
        Ask(0, SHORT),
        Ask(1, LONG),
        Ask(1, OTHER),
        Ask(1, OTHER, SEEDED),
        Ask(0, OTHER, GRAMMAR),
    ]
    with two_ranks(checkpoints.spec(FAMILY), IN_ONE_PROCESS, steering=False, alone=True) as ranks:
        alone = ranks.serve(*asks)
    assert alone.stays_in_graphs and alone.lengths(0) == alone.lengths(1) == {3}
    expected = {ask.key: reply for ask, reply in zip(asks, alone.replies, strict=True)}

    def check(ranks, *asks, **options):
        served = ranks.serve(*asks, **options)
        assert served.replies == [expected[ask.key] for ask in asks]
        return served

    return check


@pytest.fixture(scope="class")
def with_mtp():
    with two_ranks(checkpoints.spec(FAMILY), IN_ONE_PROCESS) as ranks:
        assert "up to 3 draft tokens a step" in ranks.server.log
        yield ranks


@pytest.fixture
def ranks(with_mtp):
    with_mtp.call("dictate", LENGTHS)
    return with_mtp


class TestAHeadWithExperts:
    @pytest.mark.parametrize("rank", [0, 1])
    def test_an_idle_rank_follows_the_length(self, ranks, check, rank):
        served = check(ranks, Ask(rank, SHORT))
        assert served.lengths(rank) == {0, 1, 2, 3} and served.stays_in_graphs
        assert all(pair[1 - rank].is_dummy for pair in served.steps)
        # The scheduler made room for 3 draft tokens in each step, and counts only the real ones.
        verified = sum(pair[rank].rows[0] - 1 for pair in served.decodes if not pair[rank].is_dummy)
        assert 0 < served.counts["accepted"][rank] < served.counts["draft"][rank] <= verified

    def test_a_rank_that_wakes_and_prefills_joins_in_at_the_same_length(self, ranks, check):
        served = check(ranks, Ask(0, SHORT), Ask(1, LONG), Ask(1, OTHER))
        assert served.stays_in_graphs and all(served.counts["accepted"])
        assert any(one.prefills and max(zero.rows) < 4 for zero, one in served.steps)
        both = [pair for pair in served.decodes if not any(step.is_dummy for step in pair)]
        assert len({zero.rows[0] for zero, _ in both}) > 1

    def test_a_rank_that_opts_out_gets_no_drafts_and_the_other_keeps_its_own(self, ranks, check):
        served = check(ranks, Ask(1, OTHER, cap=0), Ask(0, SHORT))
        assert served.lengths(1) == {0} and len(served.lengths(0)) > 2
        assert served.counts["accepted"][0] > 0 == served.counts["draft"][1]
        eager = [pair for pair in served.decodes if not pair[0].is_all_in_graphs]
        assert eager and all(
            zero.rows != one.rows == [1] and not one.is_dummy for zero, one in eager
        )

    def test_steering_changes_both_ranks_length_in_one_step(self, ranks, check):
        ranks.call("dictate", [[3], [3]])
        try:
            served = check(ranks, Ask(0, SHORT), Ask(1, OTHER), meanwhile=lambda: ranks.steer(1))
        finally:
            ranks.steer(None)
        assert served.lengths(0) == {1, 3} and served.stays_in_graphs

    def test_a_seed_and_a_grammar_give_the_platforms_replies(self, ranks, check):
        served = check(ranks, Ask(0, OTHER, GRAMMAR), Ask(1, OTHER, SEEDED))
        assert served.lengths(1) == {3} and min(served.lengths(0)) < 3
        assert served.stays_in_graphs and all(served.counts["accepted"])

    @pytest.mark.parametrize("other_rank", [0, 1])
    def test_the_length_waits_to_rise_for_a_request_that_sits_out(self, ranks, check, other_rank):
        def hold_back_and_raise_the_length():
            ranks.call("hold_back", 0, 12)
            ranks.call("dictate", [[3], [3]])

        ranks.call("dictate", [[1], [1]])
        asks = Ask(0, SHORT), Ask(other_rank, OTHER)
        served = check(ranks, *asks, meanwhile=hold_back_and_raise_the_length)
        rows = [step.rows[0] for pair in served.decodes for step in pair if not step.is_dummy]
        assert rows.index(4) > 10 and served.stays_in_graphs

    def test_a_prediction_is_followed_beside_a_rank_that_has_none(self, ranks, check):
        (reply,) = check(ranks, Ask(1, OTHER)).replies
        served = check(ranks, Ask(0, SHORT), Ask(1, OTHER, prediction=reply))
        accepted, drafted = served.counts["accepted"], served.counts["draft"]
        assert accepted[1] == drafted[1] > 0 and 0 < accepted[0] < drafted[0]
        assert served.stays_in_graphs

    def test_the_leaders_tuner_learns_and_chooses_the_length_for_both(self, ranks, check):
        ranks.call("dictate", [None, None])
        before = ranks.call("tuner_decisions")["decisions"]
        assert check(ranks, Ask(0, SHORT), Ask(1, OTHER)).stays_in_graphs
        after = ranks.call("tuner_decisions")
        assert after["decisions"] > before and after["knows_costs"]

    def test_without_the_agreement_the_ranks_hang(self, ranks):
        """This ends the server, so it comes last."""
        ranks.call("ignore_other_ranks")
        with pytest.raises(openai.APIError):
            ranks.serve(Ask(0, SHORT))
        assert re.search("monitoredBarrier|mismatch between collectives", ranks.server.log)


@pytest.mark.parametrize(
    ("method", "scheduling"),
    [("eagle3", "--no-async-scheduling"), ("dflash", "--async-scheduling")],
)
def test_the_length_changes_under_a_dense_head(check, method, scheduling):
    with two_ranks(checkpoints.spec(FAMILY, method), IN_ONE_PROCESS, scheduling) as ranks:
        ranks.call("dictate", LENGTHS)
        served = check(ranks, Ask(0, SHORT), Ask(1, LONG), Ask(1, OTHER))
    assert served.lengths(0) == {0, 1, 2, 3} and served.stays_in_graphs
    assert sum(served.counts["accepted"]) > 0


@pytest.mark.parametrize("method", ["mtp", "ngram"])
def test_a_recurrent_state_survives_the_cuts_also_at_the_end_of_a_block(method):
    """The lookup is tried here, since vllm-ascend's graphs for MLA fail under one without us."""
    model, spec = with_experts.qwen3_5(), checkpoints.spec("qwen3.5", method)
    with two_ranks(spec, IN_ONE_PROCESS, "--enable-prefix-caching", model=model) as ranks:
        block = int(re.search(r'[{,]block_size="(\d+)"', ranks.server.metrics())[1])
        prompts = [(4 * LONG)[: block - TOKENS // 2], SHORT]
        ranks.call("dictate", LENGTHS)
        served = ranks.serve(Ask(0, prompts[0]), Ask(1, prompts[1]))
    with on_vllm_ascend(model, alone=True, enforce_eager=True) as engine:
        assert served.replies == engine.generate(prompts, max_tokens=TOKENS).tokens
    assert len(prompts[0]) < block < len(prompts[0]) + TOKENS and served.counts["accepted"][0] > 0
    assert served.lengths(0) == {0, 1, 2, 3} and served.stays_in_graphs


def test_ranks_that_split_the_output_layer_change_length_too(check):
    """Their workers are processes of their own, so this steers the length."""
    spec = checkpoints.spec(FAMILY) | {"adaptive_length": False}
    options = {"finegrained_tp_config": {"lmhead_tensor_parallel_size": 2}}
    with two_ranks(spec, f"--additional-config={json.dumps(options)}", IN_WORKERS) as ranks:
        lengths = set()
        for first, then in ((3, 0), (1, 2)):
            ranks.steer(first)
            served = check(ranks, Ask(0, SHORT), Ask(1, LONG), meanwhile=partial(ranks.steer, then))
            assert served.stays_in_graphs and served.counts["accepted"][0] > 0
            lengths |= served.lengths(0)
        check(ranks, Ask(0, SHORT), Ask(1, OTHER, cap=0))
    assert lengths == {0, 1, 2, 3}


def test_at_a_fixed_length_a_cap_on_one_rank_changes_no_ranks_passes(check):
    spec = checkpoints.spec(FAMILY) | {"adaptive_length": False}
    with two_ranks(spec, IN_ONE_PROCESS, steering=False) as ranks:
        capped = check(ranks, Ask(0, SHORT, cap=1), Ask(1, OTHER, cap=0))
        served = check(ranks, Ask(0, SHORT))
    assert capped.lengths(0) == {1} and capped.lengths(1) == {0}
    assert served.lengths(0) == {3} and served.stays_in_graphs and served.counts["accepted"][0]


@contextmanager
def decode_nodes_ranks(method, folder):
    """Has a prefill node leave the prompts' blocks in `folder`, and starts the decode node."""
    model, spec = checkpoints.target(FAMILY), checkpoints.spec(FAMILY, method)
    producer = file_connector.node("kv_producer", folder)
    with on_vllm_ascend(model, spec, kv_transfer_config=producer, enforce_eager=True) as engine:
        extra = {"kv_transfer_params": file_connector.FOR_PREFILL}
        engine.generate([SHORT, OTHER], max_tokens=1, extra_args=extra)
    flags = [
        f"--kv-transfer-config={json.dumps(file_connector.node('kv_consumer', folder))}",
        '--additional-config={"scheduler_config": {"recompute_scheduler_enable": true}}',
    ]
    body = {"kv_transfer_params": file_connector.FOR_DECODE}
    options = {"extension": "WithMC2", "with_every_request": body}
    with two_ranks(spec, IN_ONE_PROCESS, *flags, **options) as ranks:
        ranks.call("dictate", LENGTHS)
        yield ranks


ARRIVALS = [Ask(0, SHORT), Ask(1, OTHER), Ask(0, OTHER), Ask(1, SHORT)]


def test_a_decode_nodes_ranks_run_every_step_in_graphs(check, tmp_path):
    with decode_nodes_ranks("mtp", tmp_path) as ranks:
        served = check(ranks, *ARRIVALS)
    assert served.decodes == served.steps and served.stays_in_graphs
    assert served.lengths(0) == {0, 1, 2, 3} and all(served.counts["accepted"])
    assert all(zero.rows[0] == one.rows[0] for zero, one in served.steps)


def test_ranks_that_skip_the_exchange_each_follow_their_own_tuner(check, tmp_path):
    with decode_nodes_ranks("eagle3", tmp_path) as ranks:
        served = check(ranks, *ARRIVALS)
    assert served.decodes == served.steps and served.stays_in_graphs
    assert served.lengths(0) == served.lengths(1) == {0, 1, 2, 3} and all(served.counts["accepted"])
    assert any(zero.rows[0] != one.rows[0] for zero, one in served.steps)
