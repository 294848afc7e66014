"""Real engines, each in a process of its own, started as a user's would be."""

import multiprocessing
import os
import traceback
from dataclasses import dataclass

import cloudpickle

from tests.support import forking
from vllm_ascend_spec.tools.bench.engine_process import end_process_tree

DEFAULTS = {
    "dtype": "float32",
    "max_model_len": 1024,
    "max_num_seqs": 16,
    "max_num_batched_tokens": 512,  # start-up profiles a step of so many
    "num_gpu_blocks_override": 40,
    "disable_log_stats": False,
}
AS_USERS_RUN_THE_HOST = {"ASCEND_SPEC_REHEARSAL": "0"}


def _serve(pipe, payload):
    model, options, before_start, short_cuts = cloudpickle.loads(payload)
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ.update(AS_USERS_RUN_THE_HOST if short_cuts else {})
    llm = None
    try:
        from vllm import LLM

        if before_start:
            before_start()
        llm = LLM(model, **options)
        pipe.send_bytes(cloudpickle.dumps((True, None)))
    except BaseException:
        pipe.send_bytes(cloudpickle.dumps((False, traceback.format_exc())))
    while llm and (message := pipe.recv_bytes()):
        try:
            function, args, kwargs = cloudpickle.loads(message)
            pipe.send_bytes(cloudpickle.dumps((True, function(llm, *args, **kwargs))))
        except Exception:
            pipe.send_bytes(cloudpickle.dumps((False, traceback.format_exc())))


class EngineError(Exception):
    pass


class Engine:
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
        self._pipe, theirs = multiprocessing.Pipe()
        payload = cloudpickle.dumps((model, options, before_start, short_cuts))
        start = forking.fork if not env or env == shared_env else forking.spawn
        self._process = start(_serve, theirs, payload, **env or {})
        theirs.close()
        try:
            self._answer()
        except BaseException:
            self.close()
            raise

    def _answer(self):
        succeeded, value = cloudpickle.loads(self._pipe.recv_bytes())
        if not succeeded:
            raise EngineError(value)
        return value

    def run(self, function, *args, **kwargs):
        """Calls `function(llm, ...)` in the engine's process."""
        self._pipe.send_bytes(cloudpickle.dumps((function, args, kwargs)))
        return self._answer()

    def generate(self, prompts, params=None, **shared):
        """`params` has one dict of SamplingParams for each prompt; `shared` applies to all."""
        from tests.support import inside

        params = [{"temperature": 0, **shared, **own} for own in params or [{}] * len(prompts)]
        return self.run(inside.generate, prompts, params)

    def close(self):
        end_process_tree(self._process.pid)
        self._process.join()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()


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
