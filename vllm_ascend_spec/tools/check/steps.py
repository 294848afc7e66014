"""Times a decode step at each draft length, in an engine with random weights."""

import json
import tempfile
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_ascend_spec import upstream
from vllm_ascend_spec.speculation.backend import current_backend
from vllm_ascend_spec.speculation.scheduler.lengths import batch_lengths
from vllm_ascend_spec.speculation.tuner.trials import Trial
from vllm_ascend_spec.tools.check import Finding, NotTried, attempt
from vllm_ascend_spec.tools.check.isolation import run_isolated
from vllm_ascend_spec.tools.check.report import Measurements, timed_model
from vllm_ascend_spec.tools.engine_process import launcher

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker

_BATCH_SIZES = (1, 8, 32)
_MAX_K = 7
_ROUNDS = 3  # of which the shortest counts
_DEADLINE_SECONDS = 900


def _time_in_worker(worker: "Worker") -> list[dict[str, Any]] | str:
    """Returns the times, or why there are none."""
    from vllm_ascend_spec.speculation.startup.batch import MadeUpBatch

    backend, config = current_backend(), worker.vllm_config
    if reason := backend.reason_not_to_time(worker):
        return reason
    lengths = sorted({0, *batch_lengths(config)})
    trials = [Trial(requests, k, k) for requests in _BATCH_SIZES for k in lengths]
    trials.append(Trial(2, 0, 0, prefills=True))
    batch = MadeUpBatch(worker, backend.step_model(config), max(_BATCH_SIZES))
    with upstream.as_in_warm_up(worker.model_runner), closing(batch):
        return [
            {
                "requests": trial.requests,
                "draft_length": trial.verified,
                "with_prefill": trial.prefills,
                "ms": 1e3 * min(batch.time(trial) for _ in range(_ROUNDS)),
            }
            for trial in filter(batch.can_run, trials)
        ]


def _time_in_engine(folder: str) -> list[dict[str, Any]] | str:
    """Starts an engine on the config in `folder`. This runs in a child process."""
    from vllm import LLM

    llm = LLM(
        folder,
        load_format="dummy",
        dtype="bfloat16",
        # A lookup's own time is small, so a step's time is nearly all the target's.
        speculative_config={"method": "ngram", "num_speculative_tokens": _MAX_K},
        skip_tokenizer_init=True,
        block_size=128,
        compilation_config={"decode_cudagraph_capture_request_sizes": list(_BATCH_SIZES)},
        max_model_len=256,
        max_num_seqs=max(_BATCH_SIZES),
        max_num_batched_tokens=512,
        num_gpu_blocks_override=2 * max(_BATCH_SIZES) + 1,
        use_tqdm_on_load=False,
    )
    return llm.collective_rpc(_time_in_worker)[0]


def finding(environment: Mapping[str, str], measured: Measurements) -> Finding:
    name, sizes = timed_model()

    def time_steps() -> str:
        with tempfile.TemporaryDirectory() as folder:
            config = sizes | {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3"}
            Path(folder, "config.json").write_text(json.dumps(config))
            times = run_isolated(launcher(environment), _DEADLINE_SECONDS, _time_in_engine, folder)
        if isinstance(times, str):
            raise NotTried(times)
        measured.steps = {"model": name, "times": times}
        alone = (f"{t['ms']:.3g} at {t['draft_length']}" for t in times if t["requests"] == 1)
        return f"ms for one request to {name}, by draft length: {', '.join(alone)}"

    remedy = "It needs 20 GB free on an NPU. If there is, report this with `check --json`."
    return attempt("time of a step", remedy, time_steps)
