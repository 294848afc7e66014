"""Watches and disturbs the steps that an engine times at start-up. It all runs in its process."""

from itertools import count
from types import SimpleNamespace

from tests.support import inside
from vllm_ascend_spec import upstream
from vllm_ascend_spec.speculation.config import spec_config

TIMING = {"ASCEND_SPEC_STARTUP_TIMING": "1"}
graphs_taken = {}  # Trial -> the requests and rows of the target's graph, or None for no graph.


def watch(fails_at=None):
    """Has every timed step take 10 ms, and notes its graph. The `fails_at`th step raises an error
    between its forward pass and its sampling."""
    from vllm_ascend_spec.speculation.startup import batch

    ticks, steps, time = count(), count(), batch.MadeUpBatch.time
    batch.time = SimpleNamespace(perf_counter=lambda: next(ticks) / 100)

    def out_of_memory(*args):
        raise RuntimeError("out of memory")

    def watched(self, trial):
        runner = self._runner
        manager, gather = runner.cudagraph_manager, runner.gather_batch_req_state
        replay = manager.run_fullgraph

        def beginning(*args):
            graphs_taken[trial] = None
            return gather(*args)

        def replaying(graph):
            graphs_taken[trial] = (graph.num_reqs, graph.num_tokens)
            return replay(graph)

        sample = out_of_memory if next(steps) == fails_at else runner.sample
        with (
            upstream.temporarily(runner, gather_batch_req_state=beginning, sample=sample),
            upstream.temporarily(manager, run_fullgraph=replaying),
        ):
            return time(self, trial)

    batch.MadeUpBatch.time = watched


def timings(llm):
    return spec_config(inside.scheduler(llm).vllm_config).timings


def graphs_claimed_and_taken(llm):
    forwards = [work.shape[0] for work, _ in timings(llm)]
    claimed = [None if eager else (requests, rows) for requests, rows, eager in forwards]
    return claimed, list(graphs_taken.values())


def state_left(llm):
    """Returns what a made-up request could have left behind."""
    import numpy as np

    runner, scheduler = inside.runner(llm), inside.scheduler(llm)
    learnt = [getattr(runner.speculator, name, None) for name in ("corpus", "accept_stats")]
    return {
        "requests": len(runner.req_states.req_id_to_index),
        "free blocks": scheduler.kv_cache_manager.block_pool.get_num_free_blocks(),
        "learnt": [tensor.tolist() for tensor in learnt if tensor is not None],
        "next seed": np.random.randint(2**31),
        "counts": dict(scheduler.planner.report.drain()),
    }


def lengths_planned(llm, prompt, prediction):
    """Returns the reply to one request, and the draft length that each of its steps planned."""
    tuner, lengths = inside.scheduler(llm).planner.tuner, []

    def noting(*args, choose=tuner.choose):
        lengths.extend(chosen := choose(*args))
        return chosen

    params = {"temperature": 0, "max_tokens": len(prediction), "ignore_eos": True}
    with upstream.temporarily(tuner, choose=noting):
        run = inside.generate(llm, [prompt], [params | {"extra_args": {"prediction": prediction}}])
    return run.tokens[0], lengths
