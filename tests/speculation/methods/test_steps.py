"""What a decode step would cost an NPU, and that padding it to a graph's size changes nothing."""

from itertools import product

import pytest
import torch

from tests.support import inside, methods, references, steps, tiny_heads, vendor
from tests.support.checkpoints import tiny
from tests.support.engines import Engine

IN_CI = ["suffix", "draft_model", "eagle3", "mlp_speculator"]  # Each captures in its own way.
LIKE_EAGLE3 = ["eagle", "mtp"]  # They launch the same Triton kernels.
MAX_LAUNCHES = 20
MAX_LAUNCHES_WITH_A_PREDICTION = 40


def max_launches(method):
    """The tiny block heads' KV blocks are wider than their target's, and so are zeroed apart."""
    return MAX_LAUNCHES + 2 * (method in ("dflash", "dspark"))


@pytest.fixture(scope="module", params=methods.slow_but_for(IN_CI))
def padded(request):
    """Has graphs for 4 and 68 requests only, so that 1 and 64 are both padded."""
    graphs = {"decode_cudagraph_capture_request_sizes": [4, 68]}
    options = {"max_num_seqs": 68, "num_gpu_blocks_override": 300, "enable_prefix_caching": False}
    options |= {"max_num_batched_tokens": 2048, "whole_start": True}
    spec = tiny_heads.spec(request.param)
    with Engine(
        tiny_heads.target(request.param), spec, compilation_config=graphs, **options
    ) as engine:
        engine.run(inside.use_corpus, False)
        engine.method = request.param
        yield engine


def prompts(count):
    return [[(3 + request + i % 5) for i in range(11 + request % 4)] for request in range(count)]


def attention_calls(llm):
    """Of the last step's graphs."""
    graphs = inside.runner(llm).cudagraph_manager
    target = graphs.target
    return sum(
        len(graph._calls)
        for key, graph in graphs.graphs.items()
        if (key.shape, key.variant) == (target.shape, target.variant)
    )


def counts_and_calls(llm, requests, sampling, count):
    inside.use_corpus(llm, True)
    names = steps.begin(llm, requests, sampling)
    try:
        return steps.counts_of(llm, count), attention_calls(llm)
    finally:
        steps.end(llm, names)
        inside.use_corpus(llm, False)


@pytest.mark.parametrize("requests", [1, 64])
@pytest.mark.parametrize("sampling", [steps.GREEDY, steps.TOP_P], ids=["greedy", "top-p"])
def test_a_steady_step_is_four_graphs_few_launches_and_no_wait(padded, requests, sampling):
    counts, calls = padded.run(counts_and_calls, requests, sampling, 20)
    assert not any(step.waits for step in counts)
    assert {step.launches["graph"] for step in counts} == {4}
    assert max(step.launches.total() for step in counts) <= max_launches(padded.method)
    assert calls and sum(step.updates for step in counts) <= calls * len(counts) / 10


def predicted(tokens):
    return {"extra_args": {"prediction": tokens}}


def usage(output):
    metrics = output.outputs[0].spec_decode_metrics
    return metrics.accepted_prediction_tokens, metrics.rejected_prediction_tokens


@pytest.mark.parametrize("draws", [{}, {"temperature": 1, "seed": 3}], ids=["greedy", "seeded"])
def test_a_prediction_drafts_for_its_own_request_alone_and_changes_no_reply(padded, draws):
    prompt, shared = prompts(1), {"max_tokens": 21, "ignore_eos": True} | draws
    alone = padded.generate(prompt, [{"extra_args": {"num_speculative_tokens": 0}}], **shared)
    (reply,), own = alone.tokens, padded.generate(prompt, **shared).drafts[0]
    edited = [*reply[:6], 500, 501, *reply[7:]]
    params = [predicted(reply), {}, predicted(edited), predicted(list(range(480, 510)))]
    run = padded.generate(prompt * 4, params, **shared)
    assert run.tokens == [reply] * 4 and run.drafts[1] == own
    assert usage(run.outputs[0]) == (16, 0) and usage(run.outputs[3])[0] == 0
    # A draft model that drafts for itself is right at the edit, where it outranks the prediction.
    assert usage(run.outputs[2])[0] >= (11 if padded.method == "draft_model" else 12)
    assert padded.generate(prompt * 4, **shared).drafts == [own] * 4  # in the same slots


def test_a_step_with_a_prediction_has_one_more_graph_and_no_wait(padded):
    counts, _ = padded.run(counts_and_calls, 3, steps.GREEDY | predicted([3, 4] * 300), 5)
    assert {(step.launches["graph"], step.waits.total()) for step in counts} == {(5, 0)}
    assert max(step.launches.total() for step in counts) <= MAX_LAUNCHES_WITH_A_PREDICTION


def first_decode_step(llm, requests, sampling):
    """Counts only one step, because Triton's interpreter takes seconds for each."""
    names = [steps.add_request(llm, 11, max_tokens=2, **sampling) for _ in range(requests)]
    try:
        return steps.counts_of(llm, 2)[1:]
    finally:
        steps.end(llm, names)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in methods.ALL if name not in LIKE_EAGLE3])
def test_a_step_with_tritons_kernels_is_four_graphs_few_launches_and_no_wait(name):
    most = 8  # Triton's interpreter would take minutes over 64 requests.
    options = {"compilation_config": {"decode_cudagraph_capture_request_sizes": [1, most]}}
    options |= {"max_num_seqs": most, "num_gpu_blocks_override": 200}
    options |= {"max_num_batched_tokens": 2048, "env": {"ASCEND_SPEC_KERNELS": "triton"}}
    with Engine(tiny_heads.target(name), tiny_heads.spec(name), **options) as engine:
        for requests, sampling in product((1, most), (steps.GREEDY, steps.TOP_P)):
            counts = engine.run(first_decode_step, requests, sampling)
            print(name, requests, sampling, [step.launches.total() for step in counts])
            assert not any(step.waits for step in counts)
            assert {step.launches["graph"] for step in counts} == {4}
            assert max(step.launches.total() for step in counts) <= max_launches(name)


def test_requests_that_opt_out_or_are_capped_keep_the_batch_on_graphs(padded):
    tally = padded.run(steps.come_and_go, 4, 9, 20)
    assert tally["on graphs"] == tally["decode"] and tally["uneven"] > 5


def operators_of_every_feature(llm):
    features = [
        predicted([3, 4, 5])
        | {"temperature": 0, "logprobs": 2, "prompt_logprobs": 1, "min_tokens": 3},
        {"top_k": 5, "top_p": 0.9, "min_p": 0.1, "seed": 1, "logit_bias": {3: 1}},
        {"repetition_penalty": 1.2, "frequency_penalty": 1, "allowed_token_ids": [3, 4, 5]},
    ]
    inside.generate(llm, [*prompts(2), [7] * 40], [own | {"max_tokens": 6} for own in features])
    runner = inside.runner(llm)
    captured = [graph.captured.counts for graph in runner.cudagraph_manager.graphs.values()]
    return {name for counts in (*runner.step_counts, *captured) for name in counts.launches}


def test_torch_npu_has_every_plain_operator_of_a_step(padded):
    entries = vendor.operator_table()["supported"]
    listed = {(e if isinstance(e, str) else e["func"]).partition("(")[0] for e in entries}
    launched = padded.run(operators_of_every_feature)
    plain = {name[6:].removesuffix(".default") for name in launched if name.startswith("aten::")}
    rewritten = {
        name
        for name in plain
        for key in ("CompositeExplicitAutograd", "CompositeImplicitAutograd")
        if torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key)
    }
    # torch runs these through their `out` form.
    by_out = {name for name in plain if f"{name.removesuffix('_')}.out" in listed}
    missing = plain - listed - rewritten - by_out
    assert len(plain) > 20 and not missing, missing


def run_and_live_kv(llm, count, use_graphs):
    """The run, the KV cache of the tokens that were kept, and how many graphs replayed."""
    runner, blocks = inside.runner(llm), {}
    owners = (runner, runner.speculator)
    execute = runner.execute_model

    def with_garbage(output, *args, **kwargs):
        blocks.update({new.req_id: new.block_ids[0][0] for new in output.scheduled_new_reqs})
        for owner in owners:
            if buffers := getattr(owner, "input_buffers", None):
                buffers.input_ids.random_(500), buffers.positions.random_(900)
            for states in [getattr(owner, "hidden_states", None), *getattr(owner, "_states", [])]:
                states is None or states.fill_(torch.nan)
        for cache in runner.kv_caches:
            cache[0].normal_(std=100)  # the null block
        return execute(output, *args, **kwargs)

    runner.execute_model = with_garbage
    managers = [runner.cudagraph_manager, getattr(owners[1], "decode_cudagraph_manager", None)]
    for manager in filter(None, managers):
        manager._graphs_captured = use_graphs
    runner.step_counts.clear()
    try:
        few = {"allowed_token_ids": [3, 4, 5, 6]}  # so that lookups find something
        params = [{"temperature": 0, "max_tokens": 12, "ignore_eos": True} | few] * count
        run = inside.generate(llm, prompts(count), params)
    finally:
        del runner.execute_model
        for manager in filter(None, managers):
            manager._graphs_captured = True
    live = [cache[block, :, :18].clone() for block in blocks.values() for cache in runner.kv_caches]
    return run, live, sum(step.launches["graph"] for step in runner.step_counts)


@pytest.mark.parametrize("count", [1, 3, 5])
def test_garbage_in_padded_rows_changes_nothing(padded, count):
    run, live, replays = padded.run(run_and_live_kv, count, True)
    eager, eager_live, eager_replays = padded.run(run_and_live_kv, count, False)
    assert replays > 0 == eager_replays
    assert (run.tokens, run.drafts) == (eager.tokens, eager.drafts) and any(run.drafts)
    assert torch.equal(torch.cat(live, dim=-1), torch.cat(eager_live, dim=-1))


def widths_and_tokens(llm, prompt, count):
    """The width of the mask in each decode step's graph."""
    graphs, widths = inside.runner(llm).cudagraph_manager, []

    def noting(key, replay=graphs.run_fullgraph):
        widths.append(graphs.graphs[key]._max_kv_len)
        return replay(key)

    graphs.run_fullgraph = noting
    params = {"temperature": 0, "max_tokens": count, "ignore_eos": True}
    return widths, inside.generate(llm, [prompt], [params]).tokens


def test_a_graph_is_narrower_than_the_models_context_until_a_request_outgrows_it():
    target, prompt = tiny("small-vocabulary"), [3 + place % 7 for place in range(2020)]
    options = {"max_model_len": 4096, "hf_overrides": {"max_position_embeddings": 4096}}
    with Engine(target, tiny_heads.spec("ngram"), max_num_seqs=1, **options) as engine:
        widths, tokens = engine.run(widths_and_tokens, prompt, 40)
    assert widths == sorted(widths) and set(widths) == {2048, 4096}
    assert tokens == references.greedy(target, [prompt], 40)
