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
AS_USERS_RUN_THE_HOST = {"ASCEND_SPEC_REHEARSAL": "0"}


def _start_llm(model, options, before_start, short_cuts):
    os.environ.update(AS_USERS_RUN_THE_HOST if short_cuts else {})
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
        before_start=None,
        short_cuts=False,
        **options,
    ):
        """`before_start` runs in the engine's process. `env` needs a fresh interpreter, unless
        it is `shared_env`: one that many engines have, and so is worth a fork server of its own."""
        options = DEFAULTS | {"speculative_config": spec} | options
        start = forking.fork if not env or env == shared_env else forking.spawn
        super().__init__(partial(start, **env or {}))
        try:
            with _with_traceback():
                self.hold(_start_llm, model, options, before_start, short_cuts)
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
