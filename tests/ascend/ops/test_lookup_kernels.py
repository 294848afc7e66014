"""The lookups' kernels at sizes that their joint trials do not reach, and what they cost."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.interpreter import GridExecutor

from tests.support.verification import DEVICE
from vllm_ascend_spec.ascend.ops import choice
from vllm_ascend_spec.ascend.ops.choice import Kernels
from vllm_ascend_spec.ascend.ops.fallbacks import corpus, lookup
from vllm_ascend_spec.ascend.ops.fallbacks.fallback import JOINT_SAMPLES, in_place
from vllm_ascend_spec.ascend.ops.fallbacks.sample_state import SLOTS, SampleState, ints
from vllm_ascend_spec.ascend.ops.lookup import history
from vllm_ascend_spec.ascend.runtime.emulator import audit
from vllm_ascend_spec.ascend.runtime.emulator import graph as host_graph
from vllm_ascend_spec.ascend.runtime.emulator import torch_api as host_runtime
from vllm_ascend_spec.speculation.lookup.suffix import SuffixProposer
from vllm_ascend_spec.tools.check import kernels as selfcheck_kernels
from vllm_ascend_spec.tools.check.kernels import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
KINDS = {"ngram": lookup.NgramGPUSpeculator, "suffix": lookup.SuffixSpeculator}
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
on_the_host = pytest.mark.skipif(DEVICE.type != "cpu", reason="needs Triton's interpreter")
OPTIONS = {
    "prompt_lookup_min": 2,
    "prompt_lookup_max": 24,
    "suffix_decoding_max_tree_depth": 24,
    "suffix_decoding_corpus_tokens": 4096,
    "suffix_decoding_max_cached_requests": 9,
}


def world(length):
    w = SampleState(0)
    w.requests, w.slots, w.num_sampled = SLOTS, torch.arange(SLOTS), torch.ones(SLOTS).int()
    w.tokens = ints(1000, SLOTS, length)
    return w


@every_kind
@pytest.mark.parametrize("blocks", [None, 1], ids=["a part a tile", "one part"])
def test_a_match_is_found_wherever_it_lies_among_the_tiles(kind, blocks):
    w = world(7000).to(DEVICE)
    w.total_len[:] = 6500
    # For each request, where earlier copies of its ending stop, and how long they are.
    copies = [{2047: 9}, {2048: 9}, {2055: 24}, {30: 30, 5000: 23}, {900: 5, 4400: 5}, {4: 4}]
    for row, own in zip(w.tokens, copies, strict=True):
        for end, size in own.items():
            row[end - size : end] = row[6500 - size : 6500]
    speculator = lookup.speculator_for(kind, w, 15, **OPTIONS)
    plain = [found.clone() for found in lookup.proposal(speculator, w, Kernels.TORCH)]
    speculator = lookup.speculator_for(kind, w, 15, **OPTIONS)
    speculator.n_blocks = blocks or speculator.n_blocks
    drafts, scores = lookup.proposal(speculator, w, Kernels.TRITON)
    for row, end, found in zip(w.tokens, [2047, 2048, 2055, 30, 4400, 4], drafts, strict=True):
        assert found.tolist() == row[end : end + 15].tolist()
    assert_same((drafts, scores), plain)


@on_the_host
@pytest.mark.parametrize("name", KINDS)
def test_the_hosts_bodies_draft_as_the_torch_ones_do(name):
    def trial(seed, kernels):
        torch.manual_seed(seed)
        return JOINT_SAMPLES[name](seed, DEVICE, kernels)

    for seed in range(40):
        assert_same(trial(seed, Kernels.CPP), trial(seed, Kernels.TORCH))


ON_THE_HOST = [(Kernels.TRITON, 0), *((Kernels.CPP, seed) for seed in range(12))]


@pytest.mark.parametrize(
    ("body", "seed"),
    ON_THE_HOST if DEVICE.type == "cpu" else [(Kernels.TRITON, seed) for seed in range(50)],
)
def test_replies_that_share_long_runs_elect_the_same_drafts(body, seed):
    outcomes = []
    for kernels in (Kernels.TORCH, body):
        w = world(60).to(DEVICE)
        torch.manual_seed(seed)
        text = ints(1000, 60) + 2**30  # as large as a salted token
        speculator = lookup.speculator_for(lookup.SuffixSpeculator, w, 15, **OPTIONS)
        w.total_len[:] = 60
        for _ in range(2):
            w.tokens.copy_(text + ints(2, SLOTS, 60) * (ints(4, SLOTS, 60) == 0))
            with in_place(lookup.FAMILY, Kernels.TORCH):
                speculator.on_requests_finished(set(map(str, range(SLOTS))))
        w.tokens.copy_(text)
        w.total_len.copy_(ints(59, SLOTS, low=25))
        found = lookup.proposal(speculator, w, kernels)
        sizes = speculator.last_bucket[: len(w.num_sampled)] * (w.num_sampled > 0)
        outcomes.append((found, speculator.num_valid, sizes))
    assert_same(*outcomes)
    assert speculator.num_valid.count_nonzero() >= SLOTS // 2


@pytest.fixture
def launches_as_on_an_npu(monkeypatch):
    launch = GridExecutor.__call__
    monkeypatch.setattr(
        GridExecutor,
        "__call__",
        lambda self, *args, **kwargs: host_graph.launch_interpreted(
            self.fn.__name__, lambda: launch(self, *args, **kwargs)
        ),
    )


def with_its_batch_made(w):
    batch = w.batch()  # making it reads the device
    w.batch = lambda: batch
    return w


@on_the_host
@every_kind
def test_in_triton_drafting_is_two_launches(kind, launches_as_on_an_npu):
    w, counts = with_its_batch_made(SampleState(0)), audit.StepCounts()
    speculator = lookup.speculator_for(kind, w, **OPTIONS)
    with audit.observe(counts):
        lookup.proposal(speculator, w, Kernels.TRITON)
    assert counts.launches == {"triton::scan_history": 1, "triton::write_drafts": 1}
    assert not counts.waits


@every_kind
@pytest.mark.parametrize("kernels", [Kernels.TORCH, Kernels.TRITON], ids=["torch", "triton"])
def test_a_captured_lookup_serves_other_requests(kind, kernels, launches_as_on_an_npu):
    w = with_its_batch_made(world(48).to(DEVICE))
    speculator = lookup.speculator_for(kind, w, **OPTIONS)
    w.num_sampled.zero_()  # as at a capture, where all is padding
    lookup.proposal(speculator, w, kernels)  # compiles
    runtime = host_runtime if DEVICE.type == "cpu" else torch.get_device_module(DEVICE)
    graph = runtime.CUDAGraph() if DEVICE.type == "cuda" else runtime.NPUGraph()
    with runtime.graph(graph):
        captured = lookup.proposal(speculator, w, kernels)

    w.tokens.copy_(ints(3, SLOTS, 48))
    w.total_len.copy_(ints(48, SLOTS, low=30))
    w.slots.copy_(torch.randperm(SLOTS))
    w.num_sampled[:-1] = 1
    with torch.inference_mode():
        graph.replay()
    wanted = lookup.proposal(lookup.speculator_for(kind, w, **OPTIONS), w, Kernels.REFERENCE)
    assert_same(captured, wanted)
    assert (captured[1] > 0).tolist() == [True] * (SLOTS - 1) + [False]


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if torch.is_tensor(result) and not func.is_view:
            self.size = max(self.size, result.numel())
        return result


@every_kind
@pytest.mark.parametrize("max_model_len", [40_960, 40_001])
def test_plain_operators_search_no_wider_than_they_are_asked(kind, max_model_len):
    w, width = world(max_model_len), 2048
    w.slots, w.total_len[:] = w.slots.flip(0), width
    w.tokens[:, width - 5 : width] = w.tokens[:, 1000:1005]
    speculator = lookup.speculator_for(kind, w, **OPTIONS | {"suffix_decoding_corpus_tokens": 0})
    speculator.n_blocks = width // speculator.block_l
    with Largest() as seen:
        drafts, _ = lookup.proposal(speculator, w, Kernels.TORCH)
    assert seen.size == SLOTS * (width + 24)
    assert drafts.tolist() == w.tokens[w.slots, 1005:1008].tolist()


@on_the_host
def test_check_finds_a_wrong_triton_kernel(monkeypatch):
    monkeypatch.setattr(choice, "wanted", lambda: Kernels.TRITON)
    monkeypatch.setattr(history.Search, "scan", lambda *args: None)
    with pytest.raises(AssertionError, match="Mismatched"):
        selfcheck_kernels._joint(JOINT_SAMPLES["ngram"], DEVICE, interprets=False)


class Sorted(TorchDispatchMode):
    longest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "sort" in func.__name__:
            self.longest = max(self.longest, args[0].numel())
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(("reply", "blocks"), [(100, 1), (1021, 1), (1022, 2), (3000, 3)])
def test_a_finished_reply_costs_its_own_blocks_and_is_stored_whole(reply, blocks):
    w, k, prompt = world(40_960), 7, 20_000
    w.prompt_len[:], w.total_len[:] = prompt, prompt + reply
    theirs, ours = (lookup.speculator_for(lookup.SuffixSpeculator, w, k, **OPTIONS) for _ in "ab")
    ours.__class__, ours.most_drafts = SuffixProposer, k
    # Its last step accepted every draft, so the host's count is as far behind as it can be.
    ours.req_states.num_computed_tokens_np = np.full(SLOTS, prompt + reply - 1 - (k + 1))
    ours.req_states.prefill_len = SimpleNamespace(np=np.full(SLOTS, prompt))
    with in_place([corpus.ingest], Kernels.TORCH):
        theirs.on_requests_finished({"2"})
        with Sorted() as seen:
            ours._ingest({"2", "unknown"})
    assert seen.longest == 2 * (1024 * blocks + 1)  # a place has a cell for each of two keys
    assert ours.corpus[: reply + 3].equal(w.tokens[2, prompt - 3 : prompt + reply])
    assert ours.table.equal(theirs.table) and ours.max_model_len == 40_960
