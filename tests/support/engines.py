"""Real engines, each in a process of its own, started as a user's would be."""

import os
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from tests.support import forking
from vllm_ascend_spec.tools.engine_process import EngineFailure, EngineProcess

DEFAULTS = {
    "dtype": "float32",
    "max_model_len": 1024,
    "max_num_seqs": 16,
    "max_num_batched_tokens": 512,  # start-up profiles a step of so many
    "num_gpu_blocks_override": 40,
    "disable_log_stats": False,
}
WITHOUT_REHEARSAL = {"ASCEND_SPEC_REHEARSAL": "0"}
NO_TIMING = {"ASCEND_SPEC_STARTUP_TIMING": "0"}
NO_ESTIMATE_OF_GRAPHS = {"VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS": "0"}


def _quick_start(max_num_seqs):
    """Returns vLLM's own switches. Warm-up and graphs take two thirds of a rehearsed start."""
    sizes = sorted({1, min(4, max_num_seqs), max_num_seqs})  # Every batch still has a graph.
    return {
        "kernel_config": {"enable_jit_warmup": False},
        "compilation_config": {"decode_cudagraph_capture_request_sizes": sizes},
    }


def _start_llm(model, options, before_start, variables):
    os.environ.update(variables)
    from vllm import LLM

    if before_start:
        before_start()
    return LLM(model, **options)


class EngineError(Exception):
    """Its message is the whole traceback from the engine's process, also for a ValueError."""


@contextmanager
def _with_traceback():
    try:
        yield
    except EngineFailure as failure:
        raise EngineError(failure.traceback or failure.reason) from None


class Engine(EngineProcess):
    def __init__(
        self,
        model,
        spec=None,
        *,
        env=None,
        shared_env=None,
        late_env=None,
        before_start=None,
        short_cuts=False,
        whole_start=False,
        **options,
    ):
        """The engine rehearses an NPU, unless it takes the CPU's `short_cuts`. Only with
        `whole_start` does it also warm up, time steps and capture all graphs, as a user's would.

        `before_start` runs in the engine's process. `env` needs a fresh interpreter, unless many
        engines have it, and so it is worth a fork server: a choice of kernels, or `shared_env`.
        `late_env` is for variables that nothing reads while vLLM is imported.
        """
        variables = WITHOUT_REHEARSAL if short_cuts else {}
        options = DEFAULTS | {"speculative_config": spec} | options
        if not short_cuts and not whole_start:
            options = _quick_start(options["max_num_seqs"]) | options
            variables = NO_ESTIMATE_OF_GRAPHS | NO_TIMING
        is_shared = not env or env == shared_env or env.keys() == {"ASCEND_SPEC_KERNELS"}
        start = forking.fork if is_shared else forking.spawn
        super().__init__(partial(start, **env or {}))
        try:
            with _with_traceback():
                self.hold(_start_llm, model, options, before_start, variables | (late_env or {}))
        except BaseException:
            self.close()
            raise

    def run(self, function, *args, **kwargs):
        """Calls `function(llm, ...)` in the engine's process."""
        with _with_traceback():
            return super().run(function, *args, **kwargs)

    def generate(self, prompts, params=None, **shared):
        """`params` has one dict of SamplingParams for each prompt; `shared` applies to all."""
        from tests.support import inside

        params = [{"temperature": 0, **shared, **own} for own in params or [{}] * len(prompts)]
        return self.run(inside.generate, prompts, params)


@dataclass
class Run:
    outputs: list  # vLLM's RequestOutput for each prompt
    drafts: list  # for each prompt: {its length when drafted for: the drafts}
    counters: dict  # how much each of vLLM's counters rose
    accepted_by_position: list
    verified_by_position: list

    @property
    def tokens(self):
        return [list(output.outputs[0].token_ids) for output in self.outputs]

    @property
    def endings(self):
        replies = [output.outputs[0] for output in self.outputs]
        return [(list(r.token_ids), r.text, r.finish_reason, r.stop_reason) for r in replies]

    @property
    def accepted(self):
        return self.counters.get("spec_decode_num_accepted_tokens", 0)

    @property
    def drafted(self):
        return self.counters.get("spec_decode_num_draft_tokens", 0)

    @property
    def tokens_a_step(self):
        return 1 + self.accepted / self.counters["spec_decode_num_drafts"]
