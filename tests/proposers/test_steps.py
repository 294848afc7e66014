"""What a decode step would cost an NPU, and that padding it to a graph's size changes nothing."""

import pytest
import torch

from tests.support import inside, methods, tiny_heads, vendor
from tests.support.checkpoints import tiny
from tests.support.engines import Engine


@pytest.fixture(scope="module", params=methods.ALL)
def padded(request):
    """Has graphs for 4 and 68 requests only, so that 1 and 64 are both padded."""
    graphs = {"decode_cudagraph_capture_request_sizes": [4, 68]}
    options = {"max_num_seqs": 68, "num_gpu_blocks_override": 80, "enable_prefix_caching": False}
    options["max_num_batched_tokens"] = 2048
    spec = tiny_heads.spec(request.param)
    with Engine(tiny("small-vocabulary"), spec, compilation_config=graphs, **options) as engine:
        engine.run(inside.use_corpus, False)
        yield engine


def prompts(count):
    return [[(3 + request + i % 5) for i in range(11 + request % 4)] for request in range(count)]


def test_a_steady_step_never_waits_and_its_launches_do_not_grow_with_the_batch(padded):
    padded.run(inside.use_corpus, True)
    one, many = (padded.run(inside.steady_step_counts, prompts(n)) for n in (1, 64))
    padded.run(inside.use_corpus, False)
    print(f"launches: {one[-1].launches.total()}")
    assert len(one) == len(many) == 3
    assert not any(step.waits for step in one + many)
    few, more = one[-1].launches, many[-1].launches
    assert few == more, str((few - more, more - few, few["graph"]))


def operators_of_every_feature(llm):
    features = [
        {"temperature": 0, "logprobs": 2, "prompt_logprobs": 1, "min_tokens": 3},
        {"top_k": 5, "top_p": 0.9, "min_p": 0.1, "seed": 1, "logit_bias": {3: 1}},
        {"repetition_penalty": 1.2, "frequency_penalty": 1, "allowed_token_ids": [3, 4, 5]},
    ]
    inside.generate(llm, [*prompts(2), [7] * 40], [own | {"max_tokens": 6} for own in features])
    return {name for step in inside.runner(llm).step_counts for name in step.launches}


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
    managers = [m for o in owners for name, m in vars(o).items() if name.endswith("graph_manager")]
    managers += getattr(runner.speculator, "_graphs", [])
    dispatchers = [manager for manager in managers if manager is not None]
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
    for manager in dispatchers:
        manager._graphs_captured = use_graphs
    runner.step_counts.clear()
    try:
        few = {"allowed_token_ids": [3, 4, 5, 6]}  # so that lookups find something
        params = [{"temperature": 0, "max_tokens": 12, "ignore_eos": True} | few] * count
        run = inside.generate(llm, prompts(count), params)
    finally:
        del runner.execute_model
        for manager in dispatchers:
            manager._graphs_captured = True
    live = [cache[block, :, :18].clone() for block in blocks.values() for cache in runner.kv_caches]
    return run, live, sum(step.launches["graph"] for step in runner.step_counts)


@pytest.mark.parametrize("count", [1, 3, 5, 9])
def test_garbage_in_padded_rows_changes_nothing(padded, count):
    run, live, replays = padded.run(run_and_live_kv, count, True)
    eager, eager_live, eager_replays = padded.run(run_and_live_kv, count, False)
    assert replays > 0 == eager_replays
    assert (run.tokens, run.drafts) == (eager.tokens, eager.drafts) and any(run.drafts)
    assert torch.equal(torch.stack(live), torch.stack(eager_live))
