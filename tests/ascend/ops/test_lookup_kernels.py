"""Tests the lookup kernels at sizes that their joint samples do not reach, and their cost."""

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
from vllm_ascend_spec.ascend.ops.fallbacks.fallback import JOINT_SAMPLES, installed
from vllm_ascend_spec.ascend.ops.fallbacks.sample_state import SLOTS, SampleState, ints
from vllm_ascend_spec.ascend.ops.lookup import history
from vllm_ascend_spec.ascend.runtime.emulator import audit
from vllm_ascend_spec.ascend.runtime.emulator import graph as emulated_graph
from vllm_ascend_spec.ascend.runtime.emulator import torch_api as emulated_runtime
from vllm_ascend_spec.ascend.trials.comparison import assert_same
from vllm_ascend_spec.speculation.lookup.suffix import SuffixProposer
from vllm_ascend_spec.tools.check import kernels as check_kernels

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
KINDS = {"ngram": lookup.NgramGPUSpeculator, "suffix": lookup.SuffixSpeculator}
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
cpu_only = pytest.mark.skipif(DEVICE.type != "cpu", reason="needs Triton's interpreter")
OPTIONS = {
    "prompt_lookup_min": 2,
    "prompt_lookup_max": 24,
    "suffix_decoding_max_tree_depth": 24,
    "suffix_decoding_corpus_tokens": 4096,
    "suffix_decoding_max_cached_requests": 9,
}


def full_batch(length):
    """Returns a sample state in which every slot needs draft tokens and holds `length` tokens."""
    state = SampleState(0)
    state.requests = SLOTS
    state.slots = torch.arange(SLOTS)
    state.num_sampled = torch.ones(SLOTS).int()
    state.tokens = ints(1000, SLOTS, length)
    return state


@every_kind
@pytest.mark.parametrize("blocks", [None, 1], ids=["a part a tile", "one part"])
def test_a_match_is_found_wherever_it_lies_among_the_tiles(kind, blocks):
    state = full_batch(7000).to(DEVICE)
    state.total_len[:] = 6500
    # Each request gets earlier copies of its last tokens, given as {end: length}.
    copies = [{2047: 9}, {2048: 9}, {2055: 24}, {30: 30, 5000: 23}, {900: 5, 4400: 5}, {4: 4}]
    for row, own in zip(state.tokens, copies, strict=True):
        for end, size in own.items():
            row[end - size : end] = row[6500 - size : 6500]
    speculator = lookup.speculator_for(kind, state, 15, **OPTIONS)
    plain = [found.clone() for found in lookup.propose_with(speculator, state, Kernels.TORCH)]
    speculator = lookup.speculator_for(kind, state, 15, **OPTIONS)
    speculator.n_blocks = blocks or speculator.n_blocks
    drafts, scores = lookup.propose_with(speculator, state, Kernels.TRITON)
    for row, end, found in zip(state.tokens, [2047, 2048, 2055, 30, 4400, 4], drafts, strict=True):
        assert found.tolist() == row[end : end + 15].tolist()
    assert_same((drafts, scores), plain)


@cpu_only
@pytest.mark.parametrize("name", KINDS)
def test_the_cpp_bodies_draft_as_the_torch_ones_do(name):
    def run(seed, kernels):
        torch.manual_seed(seed)
        return JOINT_SAMPLES[name](seed, DEVICE, kernels)

    for seed in range(40):
        assert_same(run(seed, Kernels.CPP), run(seed, Kernels.TORCH))


CPU_CASES = [(Kernels.TRITON, 0), *((Kernels.CPP, seed) for seed in range(12))]


@pytest.mark.parametrize(
    ("body", "seed"),
    CPU_CASES if DEVICE.type == "cpu" else [(Kernels.TRITON, seed) for seed in range(50)],
)
def test_replies_that_share_long_runs_elect_the_same_drafts(body, seed):
    outcomes = []
    for kernels in (Kernels.TORCH, body):
        state = full_batch(60).to(DEVICE)
        torch.manual_seed(seed)
        text = ints(1000, 60) + 2**30  # as large as a salted token
        speculator = lookup.speculator_for(lookup.SuffixSpeculator, state, 15, **OPTIONS)
        state.total_len[:] = 60
        for _ in range(2):
            state.tokens.copy_(text + ints(2, SLOTS, 60) * (ints(4, SLOTS, 60) == 0))
            with installed(lookup.FAMILY, Kernels.TORCH):
                speculator.on_requests_finished(set(map(str, range(SLOTS))))
        state.tokens.copy_(text)
        state.total_len.copy_(ints(59, SLOTS, low=25))
        found = lookup.propose_with(speculator, state, kernels)
        sizes = speculator.last_bucket[: len(state.num_sampled)] * (state.num_sampled > 0)
        outcomes.append((found, speculator.num_valid, sizes))
    assert_same(*outcomes)
    assert speculator.num_valid.count_nonzero() >= SLOTS // 2


@pytest.fixture
def launches_as_on_an_npu(monkeypatch):
    launch = GridExecutor.__call__
    monkeypatch.setattr(
        GridExecutor,
        "__call__",
        lambda self, *args, **kwargs: emulated_graph.launch_interpreted(
            self.fn.__name__, lambda: launch(self, *args, **kwargs)
        ),
    )


def with_prebuilt_batch(state):
    batch = state.batch()  # building it reads from the device, which must happen beforehand
    state.batch = lambda: batch
    return state


@cpu_only
@every_kind
def test_in_triton_drafting_is_two_launches(kind, launches_as_on_an_npu):
    state = with_prebuilt_batch(SampleState(0))
    counts = audit.StepCounts()
    speculator = lookup.speculator_for(kind, state, **OPTIONS)
    with audit.observe(counts):
        lookup.propose_with(speculator, state, Kernels.TRITON)
    assert counts.launches == {"triton::scan_history": 1, "triton::write_drafts": 1}
    assert not counts.waits


@every_kind
@pytest.mark.parametrize("kernels", [Kernels.TORCH, Kernels.TRITON], ids=["torch", "triton"])
def test_a_captured_lookup_serves_other_requests(kind, kernels, launches_as_on_an_npu):
    state = with_prebuilt_batch(full_batch(48).to(DEVICE))
    speculator = lookup.speculator_for(kind, state, **OPTIONS)
    state.num_sampled.zero_()  # at a capture, every request is padding
    lookup.propose_with(speculator, state, kernels)  # compiles the kernels before the capture
    runtime = emulated_runtime if DEVICE.type == "cpu" else torch.get_device_module(DEVICE)
    graph = runtime.CUDAGraph() if DEVICE.type == "cuda" else runtime.NPUGraph()
    with runtime.graph(graph):
        captured = lookup.propose_with(speculator, state, kernels)

    state.tokens.copy_(ints(3, SLOTS, 48))
    state.total_len.copy_(ints(48, SLOTS, low=30))
    state.slots.copy_(torch.randperm(SLOTS))
    state.num_sampled[:-1] = 1
    with torch.inference_mode():
        graph.replay()
    wanted = lookup.propose_with(
        lookup.speculator_for(kind, state, **OPTIONS), state, Kernels.REFERENCE
    )
    assert_same(captured, wanted)
    assert (captured[1] > 0).tolist() == [True] * (SLOTS - 1) + [False]


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if torch.is_tensor(result) and not func.is_view:
            self.size = max(self.size, result.numel())
        return result


@every_kind
@pytest.mark.parametrize("max_model_len", [40_960, 40_001])
def test_the_torch_fallbacks_search_no_wider_than_they_are_asked(kind, max_model_len):
    state = full_batch(max_model_len)
    width = 2048
    state.slots = state.slots.flip(0)
    state.total_len[:] = width
    state.tokens[:, width - 5 : width] = state.tokens[:, 1000:1005]
    speculator = lookup.speculator_for(
        kind, state, **OPTIONS | {"suffix_decoding_corpus_tokens": 0}
    )
    speculator.n_blocks = width // speculator.block_l
    with LargestTensor() as seen:
        drafts, _ = lookup.propose_with(speculator, state, Kernels.TORCH)
    assert seen.size == SLOTS * (width + 24)
    assert drafts.tolist() == state.tokens[state.slots, 1005:1008].tolist()


@cpu_only
def test_check_finds_a_wrong_triton_kernel(monkeypatch):
    monkeypatch.setattr(choice, "wanted", lambda: Kernels.TRITON)
    monkeypatch.setattr(history.Search, "scan", lambda *args: None)
    with pytest.raises(AssertionError, match="Mismatched"):
        check_kernels.check_joint_sample(JOINT_SAMPLES["ngram"], DEVICE, interprets=False)


class LongestSort(TorchDispatchMode):
    longest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "sort" in func.__name__:
            self.longest = max(self.longest, args[0].numel())
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(("reply", "blocks"), [(100, 1), (1021, 1), (1022, 2), (3000, 3)])
def test_a_finished_reply_costs_its_own_blocks_and_is_stored_whole(reply, blocks):
    state = full_batch(40_960)
    k = 7
    prompt = 20_000
    state.prompt_len[:] = prompt
    state.total_len[:] = prompt + reply
    theirs = lookup.speculator_for(lookup.SuffixSpeculator, state, k, **OPTIONS)
    ours = lookup.speculator_for(lookup.SuffixSpeculator, state, k, **OPTIONS)
    ours.__class__ = SuffixProposer
    ours.max_k = k
    # The last step accepted every draft token, so the host's count is as far behind as it can be.
    ours.req_states.num_computed_tokens_np = np.full(SLOTS, prompt + reply - 1 - (k + 1))
    ours.req_states.prefill_len = SimpleNamespace(np=np.full(SLOTS, prompt))
    with installed([corpus.ingest], Kernels.TORCH):
        theirs.on_requests_finished({"2"})
        with LongestSort() as seen:
            ours._ingest({"2", "unknown"})
    assert seen.longest == 2 * (1024 * blocks + 1)  # each place is indexed under two hash keys
    assert ours.corpus[: reply + 3].equal(state.tokens[2, prompt - 3 : prompt + reply])
    assert ours.table.equal(theirs.table) and ours.max_model_len == 40_960
