"""Functions that run in an engine's process."""

from collections import Counter, defaultdict
from contextlib import contextmanager

import numpy as np
from vllm import SamplingParams

from tests.support.engines import Run
from vllm_ascend_spec.ascend.runtime.emulator import plain_operators
from vllm_ascend_spec.ascend.runtime.emulator.audit import unobserved


def scheduler(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler


def runner(llm):
    """None where the workers are other processes."""
    executor = llm.llm_engine.engine_core.engine_core.model_executor
    return executor.driver_worker.model_runner if hasattr(executor, "driver_worker") else None


def record_drafts(model_runner, log, name_of=lambda request: request.split("-")[0]):
    """Notes what the proposer returns, in `log[request][length]`, and changes nothing."""
    propose, states = model_runner.speculator.propose, model_runner.req_states

    def recording(*args, **kwargs):
        drafts = propose(*args, **kwargs)
        if kwargs.get("dummy_run"):
            return drafts
        batch = args[0]
        with unobserved():
            lengths = states.total_len.gpu[batch.idx_mapping].tolist()
            for request, length, row in zip(batch.req_ids, lengths, drafts.tolist(), strict=True):
                if found := [token for token in row if token >= 0]:
                    log[name_of(request)][length] = found
        return drafts

    model_runner.speculator.propose = recording


@contextmanager
def recorded_drafts(llm):
    log, model_runner = defaultdict(dict), runner(llm)
    if model_runner is None or model_runner.speculator is None:
        yield log
        return
    propose = model_runner.speculator.propose  # a guest has put its own on the instance
    record_drafts(model_runner, log)
    try:
        yield log
    finally:
        model_runner.speculator.propose = propose


def _counters(llm):
    counters, by_position = Counter(), defaultdict(lambda: np.zeros(16, dtype=int))
    for metric in llm.get_metrics():
        name = metric.name.removeprefix("vllm:")
        if "position" in metric.labels:
            by_position[name][int(metric.labels["position"])] = metric.value
        elif hasattr(metric, "values"):
            by_position[name][: len(metric.values)] = metric.values
        elif hasattr(metric, "value"):
            counters[name] += metric.value
    return counters, by_position


def generate(llm, prompts, params):
    prompts = [p if isinstance(p, str | dict) else {"prompt_token_ids": p} for p in prompts]
    before, positions_before = _counters(llm)
    with recorded_drafts(llm) as log:
        outputs = llm.generate(prompts, [SamplingParams(**own) for own in params], use_tqdm=False)
        drain(llm)
    assert not plain_operators.unlisted, f"Read CANN's source for {plain_operators.unlisted}."
    after, positions = _counters(llm)
    names = ("spec_decode_num_accepted_tokens_per_pos", "spec_decode_num_verified_tokens_per_pos")
    by_position = [(positions[name] - positions_before[name]).tolist() for name in names]
    drafts = [dict(log[output.request_id]) for output in outputs]
    return Run(outputs, drafts, dict(after - before), *by_position)


def drain(llm):
    """Finishes the steps that asynchronous scheduling still has in flight. A prefill node never
    runs out of empty ones while it holds blocks for a peer."""
    queue = llm.llm_engine.engine_core.engine_core.batch_queue
    sends = scheduler(llm).connector is not None
    while queue and (not sends or any(entry[1].num_scheduled_tokens for entry in queue)):
        llm.llm_engine.step()


def forget_prefixes(llm):
    drain(llm)
    assert llm.reset_prefix_cache()


def set_token_budget(llm, tokens=None):
    """None restores the engine's own."""
    own = llm.llm_engine.vllm_config.scheduler_config
    most = own.max_num_scheduled_tokens or own.max_num_batched_tokens
    scheduler(llm).max_num_scheduled_tokens = tokens or most


def dictate_steps(llm, lengths):
    """Each step takes the next of these lengths, round and round."""
    scheduler(llm).planner.tuner.dictate(lengths)


def dictate_requests(llm, lengths):
    """Each request takes the next of these lengths, round and round."""
    scheduler(llm).planner.tuner.dictate(lengths, by_request=True)


def generate_noting_graphs(llm, prompts, params):
    """The run, and the requests and rows of each graph that the target replayed."""
    manager, shapes = runner(llm).cudagraph_manager, set()

    def replay(graph, original=manager.run_fullgraph):
        shapes.add((graph.num_reqs, graph.uniform_token_count))
        return original(graph)

    manager.run_fullgraph = replay
    try:
        return generate(llm, prompts, [params] * len(prompts)), shapes
    finally:
        del manager.run_fullgraph


def count_reports(llm, work):
    """What the scheduler reports to the metrics while `work(llm)` runs."""
    report, total = scheduler(llm).planner.report, Counter()
    drain_report = report.drain

    def keeping():
        total.update(counts := drain_report())
        return counts

    report.drain = keeping
    try:
        return work(llm), total
    finally:
        del report.drain


def use_corpus(llm, wanted):
    """Suffix decoding drafts from earlier replies too, which makes its drafts depend on them."""
    speculator = runner(llm).speculator
    if hasattr(speculator, "has_corpus"):
        speculator.reset_state()
        speculator.has_corpus = wanted


def generate_in_few_blocks(llm, blocks, prompts, params):
    forget_prefixes(llm)
    pool = scheduler(llm).kv_cache_manager.block_pool
    held = pool.get_new_blocks(pool.get_num_free_blocks() - blocks)
    try:
        return generate(llm, prompts, params)
    finally:
        pool.free_blocks(held)
