"""vllm-ascend alone, on the CPU, computes what transformers does, and is refused what an NPU would.

The other tests here compare our guest with vllm-ascend alone, which means little without these.
"""

import os
import re
from importlib import import_module
from operator import attrgetter

import pytest
import torch

from tests.support import inside, references, servers
from tests.support.checkpoints import smol
from tests.support.engines import EngineError
from tests.support.vendor_engine import (
    PATIENCE,
    checkpoints,
    graphs,
    on_vllm_ascend,
    serving_on_vllm_ascend,
)
from tests.support.vendor_engine.runtime import NPU
from vllm_ascend_spec.ascend.runtime.emulator.audit import ContractError

slow = pytest.mark.slow
# The second prompt is prefilled in two chunks, and crosses a block.
PROMPTS = [[3 + (7 * n * n + size) % 500 for n in range(size)] for size in (5, 140, 30)]
TOKENS = 14
GREEDY = {"max_tokens": TOKENS, "ignore_eos": True, "logprobs": 0}
# Of a log-probability, against transformers in float32.
BOUNDS = {
    # Sums are taken in another order. The checkpoints' residual stream holds 32 and their scores
    # have a gain of 48, which turns float32's 6e-8 into 1e-4. Ten such errors may add up.
    "float32": 1e-3,
    # The best logits lie between 4 and 8, where bfloat16 has steps of 1/32. This is four steps.
    "bfloat16": 0.125,
}
SHARED_EXPERTS = ["--data-parallel-size=2", "--api-server-count=1", "--enable-expert-parallel"]
# An NPU has these, and the seam has not.
UNKNOWN = ["torch_npu.npu_fast_gelu", "torch.ops._C_ascend.bgmv_expand", "torch.npu.stop_device"]
SEQUENCE_PARALLEL = {"enable_flashcomm1": True}


def alone(family, spec=(), **options):
    spec = checkpoints.spec(family) | dict(spec)
    return on_vllm_ascend(checkpoints.target(family), spec, alone=True, **options)


def logprobs(run):
    """Returns the log-probability of each token of each reply."""
    replies = [output.outputs[0] for output in run.outputs]
    return [
        [step[token].logprob for token, step in zip(r.token_ids, r.logprobs, strict=True)]
        for r in replies
    ]


def expected_rows(model, prompt, reply):
    return references.log_probabilities(model, prompt + reply)[len(prompt) - 1 : -1]


def assert_as_transformers(model, prompt, reply, found, dtype="float32"):
    best = expected_rows(model, prompt, reply).max(dim=-1)
    assert reply == best.indices.tolist()
    error = float((torch.tensor(found) - best.values).abs().max())
    print(f"The largest error of a log-probability is {error:.1e}.")
    assert error < BOUNDS[dtype]


def launches(worker):
    return graphs.launches.copy()


def assert_decodes_as_transformers(engine, family, dtype="float32"):
    before = engine.run(lambda llm: llm.collective_rpc(launches))
    run = engine.generate(PROMPTS, **GREEDY)
    for case in zip(PROMPTS, run.tokens, logprobs(run), strict=True):
        assert_as_transformers(checkpoints.target(family), *case, dtype)
    assert 0 < run.accepted < run.drafted
    after = engine.run(lambda llm: llm.collective_rpc(launches))
    assert all(new["replay"] > old["replay"] for new, old in zip(after, before, strict=True))


def classes(llm):
    runner = inside.runner(llm)
    parts = runner, runner.speculator, runner.cudagraph_manager, inside.scheduler(llm)
    return [type(part).__module__.partition(".")[0] for part in parts]


def call_by_name(llm, name):
    package, _, path = name.partition(".")
    attrgetter(path)(import_module(package))()


def in_ci_if(is_in_ci, *values):
    return pytest.param(*values, marks=() if is_in_ci else slow)


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        in_ci_if((family, dtype) == ("deepseek", "float32"), family, dtype)
        for family in checkpoints.FAMILIES
        for dtype in BOUNDS
    ],
)
def test_each_family_decodes_as_transformers_does(family, dtype):
    with alone(family, dtype=dtype) as engine:
        *runner, scheduler = engine.run(classes)
        assert set(runner) == {"vllm_ascend"} and scheduler != "vllm_ascend_spec"
        assert_decodes_as_transformers(engine, family, dtype)
        for name in UNKNOWN:
            with pytest.raises(EngineError, match=f"Error: .*{name.rpartition('.')[2]}"):
                engine.run(call_by_name, name)


@slow
@pytest.mark.parametrize("family", ["glm5", "qwen3.5"])  # Between them they take every short cut.
def test_the_short_cuts_change_no_token_and_no_draft(family):
    runs, params = [], [{}, {"temperature": 1, "seed": 1}]
    graph = {"decode_cudagraph_capture_request_sizes": [2]}
    for short_cuts in (True, False):
        sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "compilation_config": graph}
        with alone(family, short_cuts=short_cuts, **sizes) as engine:
            greedy = engine.generate(PROMPTS[:1], **GREEDY)
            runs.append([greedy, engine.generate([[9, 8], [7]], params, max_tokens=6, logprobs=0)])
    for quick, whole in zip(*runs, strict=True):
        assert quick.tokens == whole.tokens and quick.drafts == whole.drafts
        for one, other in zip(logprobs(quick), logprobs(whole), strict=True):
            assert one == pytest.approx(other, abs=BOUNDS["float32"])
    assert runs[0][0].accepted > 0


def generate_by_pattern(llm, pattern):
    from vllm.sampling_params import StructuredOutputsParams

    params = {"structured_outputs": StructuredOutputsParams(regex=pattern), "temperature": 0}
    return inside.generate(llm, ["ABC"], [params | {"max_tokens": 20}])


@slow
def test_its_own_sampler_draws_from_the_target_and_follows_a_grammar():
    model, prompt = checkpoints.target("qwen3"), PROMPTS[0]
    pattern = "[@-O]{3}x[@-O]{8}"  # Left to itself, the model never writes an x.
    with alone("qwen3", {"draft_sample_method": "probabilistic"}) as engine:
        seeds = [{"seed": seed} for seed in range(4)]
        run = engine.generate([prompt] * 4, seeds, temperature=1, max_tokens=30, ignore_eos=True)
        filtered = engine.generate([prompt], temperature=1, top_k=1, top_p=0.9, **GREEDY)
        by_pattern = engine.run(generate_by_pattern, pattern)
    best = torch.cat([expected_rows(model, prompt, reply) for reply in run.tokens]).max(dim=-1)
    hits, chances = (best.indices == torch.tensor(run.tokens).flatten()).sum(), best.values.exp()
    deviation = (chances * (1 - chances)).sum().sqrt()
    assert abs(hits - chances.sum()) < 4 * deviation < len(chances) - chances.sum()  # Greedy fails.
    assert run.accepted > 0
    assert filtered.tokens == references.greedy(model, [prompt], TOKENS)
    assert re.fullmatch(pattern, by_pattern.outputs[0].outputs[0].text)


def disagree(worker, how):
    """Returns the error that this rank gets, in a group of its own so that the engine lives on."""
    os.environ[PATIENCE] = "5"
    group = torch.distributed.new_group([0, 1], backend="gloo")
    first = worker.rank == 0
    tensors, recorded = [torch.ones(2, 3), torch.ones(3, 2)], [graphs.NPUGraph(), graphs.NPUGraph()]
    for tensor, graph in zip(tensors, recorded, strict=True):
        with graphs.graph(graph):
            torch.distributed.all_reduce(tensor, group=group)
    try:
        if how == "not at all":
            recorded[0].replay()
            return tensors[0].unique().tolist()
        if how == "on the graph":
            recorded[first].replay()
        elif how == "on the kind" and not first:
            torch.distributed.broadcast(tensors[0], 0, group=group)
        elif first:
            torch.distributed.all_reduce(tensors[0], group=group)
    except RuntimeError as error:
        return str(error)
    return None


@slow
def test_two_tensor_parallel_ranks_decode_as_transformers_and_must_agree():
    with alone("deepseek", tensor_parallel_size=2, enable_expert_parallel=True) as engine:
        assert_decodes_as_transformers(engine, "deepseek")

        def on_each_rank(how):
            return engine.run(lambda llm: llm.collective_rpc(disagree, args=(how,)))

        assert on_each_rank("not at all") == [[4], [4]]  # summed in the capture, and in the replay
        for how in ("on the graph", "on the kind"):
            assert all("mismatch between collectives" in error for error in on_each_rank(how))
        assert "Ranks 1 failed to pass" in on_each_rank("on whether to call")[0]


def is_sequence_parallel(worker):
    from vllm_ascend.utils import enable_sp

    return enable_sp(worker.vllm_config)


@slow
def test_two_sequence_parallel_ranks_decode_as_transformers_in_bfloat16():
    options = {"tensor_parallel_size": 2, "additional_config": SEQUENCE_PARALLEL}
    with alone("qwen3.5", dtype="bfloat16", **options) as engine:
        assert engine.run(lambda llm: llm.collective_rpc(is_sequence_parallel)) == [True, True]
        assert_decodes_as_transformers(engine, "qwen3.5", "bfloat16")


def assert_serves_as_transformers(server, model, prompt, rank=0):
    reply = server.client.completions.create(
        model="m",
        prompt=prompt,
        max_tokens=TOKENS,
        temperature=0,
        logprobs=0,
        extra_body={"ignore_eos": True, "return_token_ids": True},
        extra_headers={"X-data-parallel-rank": str(rank)},
    ).choices[0]
    assert_as_transformers(model, prompt, reply.token_ids, reply.logprobs.token_logprobs)


def accepted_by_rank(server):
    name = "vllm:spec_decode_num_accepted_tokens_total"
    return [float(s.split()[-1]) for s in server.metrics().splitlines() if s.startswith(name)]


@slow
@pytest.mark.parametrize("is_split", [False, True], ids=["two ranks", "four, sequence-parallel"])
def test_data_parallel_ranks_that_share_experts_decode_as_transformers(is_split):
    model, spec = checkpoints.target("deepseek"), checkpoints.spec("deepseek")
    flags = SHARED_EXPERTS + ["--tensor-parallel-size=2"] * is_split
    env = {"VLLM_ASCEND_ENABLE_FLASHCOMM1": "1"} if is_split else {}
    with serving_on_vllm_ascend(model, spec, *flags, alone=True, **env) as server:
        for rank in (0, 1):  # The other is idle, and runs dummy steps.
            assert_serves_as_transformers(server, model, PROMPTS[2 * rank], rank)
        assert [count > 0 for count in accepted_by_rank(server)] == [True, True]
        assert ("FlashComm1 is enabled." in server.log) == is_split
        assert "vllm-ascend-spec" not in server.log.replace("vllm-ascend-spec/", "")


@slow
def test_the_real_command_serves_real_weights_in_processes_of_its_own():
    model = smol("135M")
    spec = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    prompt = references.tokenizer().encode("one two three four, one two three four, one two")
    flags = ["-cc.cudagraph_mode=FULL_DECODE_ONLY", "--max-num-seqs=1"]
    with serving_on_vllm_ascend(model, spec, *flags, alone=True, program=servers.VLLM) as server:
        assert_serves_as_transformers(server, model, prompt)
        assert accepted_by_rank(server)[0] > 0 and "ACL graph replay is active" in server.log


scale = graphs.operator("scale", lambda tensor, factor, out: out.copy_(tensor * factor))


class Updatable:
    """A graph of one call that is updated as vllm-ascend's attention is."""

    def __init__(self):
        self.given, self.scaled = torch.ones(2), torch.zeros(2)
        self.graph, self.event = graphs.NPUGraph(), graphs.ExternalEvent()
        self.stream = NPU["Stream"]()
        with graphs.graph(self.graph):
            self.event.wait()
            self.event.reset()
            NPU["graph_task_group_begin"](None)
            scale(self.given, 2, self.scaled)
            self.handle = NPU["graph_task_group_end"](None)
            self.result = self.scaled + 1

    def step(self, factor, waits=True):
        if waits:
            self.stream.wait_stream(NPU["current_stream"]())
        self.graph.replay()
        graphs.graph_task_update_begin(self.stream, self.handle)
        scale(self.given, factor, self.scaled)
        graphs.graph_task_update_end(self.stream)
        self.event.record(self.stream)
        return self.result.tolist()


@pytest.fixture
def updatable():
    yield Updatable()
    graphs.NPUGraph.paused = None


def test_a_replay_waits_for_its_update_and_reads_its_buffers_anew(updatable):
    assert updatable.step(5) == [6, 6]
    updatable.given.fill_(2)
    assert updatable.step(7) == [15, 15]


@pytest.mark.parametrize("following", ["replay", "wait", "launch"])
def test_a_replay_that_is_never_updated_is_refused(updatable, following):
    updatable.step(5)
    updatable.graph.replay()
    calls = {"replay": updatable.graph.replay, "wait": NPU["synchronize"]}
    calls["launch"] = lambda: scale(torch.ones(2), 2, torch.ones(2))
    with pytest.raises(ContractError, match="never updated"):
        calls[following]()


def test_an_update_that_would_race_the_last_replay_is_refused(updatable):
    updatable.step(5)
    with pytest.raises(ContractError, match="race"):
        updatable.step(5, waits=False)


def test_a_replay_on_freed_memory_is_refused(updatable):
    del updatable.given
    updatable.graph.replay()  # It waits, since an update might still replace that argument.
    with pytest.raises(ContractError, match="freed memory"):
        updatable.event.record()


@pytest.mark.parametrize(
    "wait", [torch.Tensor.item, torch.Tensor.cpu, lambda tensor: NPU["synchronize"]()]
)
def test_a_capture_refuses_to_wait_for_the_device(wait):
    tensor = torch.ones(1)
    with pytest.raises(ContractError, match="under capture"), graphs.graph(graphs.NPUGraph()):
        wait(tensor)
