"""Warms a worker up and captures its graphs, either of which may find the device too small.

A lone worker then carries on with less. One of several cannot, since the others are waiting for it
in a collective, so it ends the start with a message.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import torch
from vllm.distributed import get_world_group
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu.warmup import warmup_kernels
from vllm.v1.worker.gpu_worker import Worker

from vllm_ascend_spec import environment, failures, upstream
from vllm_ascend_spec.ascend.graphs import budget
from vllm_ascend_spec.ascend.graphs.shapes import GraphShapes, captures_whole_steps
from vllm_ascend_spec.ascend.runtime import driver
from vllm_ascend_spec.ascend.runtime.graph import Graph
from vllm_ascend_spec.ascend.trials import cause_of
from vllm_ascend_spec.logs import logger

# CANN's error codes and messages for a shortage, from vllm-ascend's compilation/acl_graph.py.
_OUT_OF_STREAMS = ("207008", "stream resource", "stream_resources", "alloc sq cq fail")
_OUT_OF_MEMORY = ("207001", "out of memory")
_SHARE_TO_KEEP = 0.8  # of the graphs that fitted. The rest leaves room for serving.
_DURING_CAPTURE = "This happened while graphs were captured. --enforce-eager avoids that."
_FREE_MEMORY = "Lower --gpu-memory-utilization, or --kv-cache-memory-bytes if you have set that"


def _shortage(error: BaseException | None) -> str | None:
    """Returns "streams" or "memory", if the device ran out of one."""
    # Ending a failed capture may raise an error of its own, which hides the first.
    while error is not None:
        text = str(error).lower()
        if any(sign in text for sign in _OUT_OF_STREAMS):
            return "streams"
        if isinstance(error, torch.OutOfMemoryError) or any(s in text for s in _OUT_OF_MEMORY):
            return "memory"
        error = error.__context__
    return None


def _shortage_in_capture(error: RuntimeError) -> str:
    """Returns what a failed capture ran out of. Any other error is raised again, with a remedy."""
    if (shortage := _shortage(error)) is None:
        error.add_note(_DURING_CAPTURE)
        raise error
    return shortage


def _is_alone() -> bool:
    return get_world_group().world_size == 1


def _end_start(message: str) -> NoReturn:
    failures.end_start(message, ends_process=not _is_alone())


def run_requests(worker: Worker) -> None:
    """Runs requests of every kind, so that no real one waits for a kernel to load or compile."""
    runner = worker.model_runner
    torch.accelerator.empty_cache()
    try:
        return warmup_kernels(runner, worker.execute_model, worker.sample_tokens)
    except RuntimeError as error:
        if _shortage(error) != "memory":
            raise
        cause = cause_of(error)
    if not _is_alone():
        _end_start(f"Warm-up ran out of memory. {_FREE_MEMORY}. The device said: {cause}")
    last_step = SchedulerOutput.make_empty()
    last_step.finished_req_ids = set(runner.req_states.req_id_to_index)
    runner.execute_model_state = None
    with upstream.as_in_warm_up(runner):
        worker.execute_model(last_step)
    torch.accelerator.empty_cache()
    logger.warning(
        "Warm-up ran out of memory with a full batch that uses every sampling feature, and was cut "
        "short. The first requests may be slow, and such a batch would fail. %s.",
        _FREE_MEMORY,
    )


def _capture_failure(shortage: str, captured: int, cause: str) -> str:
    remedies = [_FREE_MEMORY if shortage == "memory" else driver.UPGRADE]
    if fewer := int(_SHARE_TO_KEEP * captured):
        remedies.append(f"set {environment.MAX_GRAPHS}={fewer}")
    return (
        f"Capturing graphs ran out of {shortage} after {captured} of them. {', or '.join(remedies)}"
        f", or pass --enforce-eager. The device said: {cause}"
    )


@contextmanager
def explaining_shortages() -> Iterator[None]:
    """Ends the start with a message if a capture in the block runs out of streams or memory."""
    before = Graph.num_captured
    try:
        yield
    except RuntimeError as error:
        shortage = _shortage_in_capture(error)
        _end_start(_capture_failure(shortage, Graph.num_captured - before, cause_of(error)))


def capture_graphs(worker: Worker) -> None:
    """Captures the graphs, or else a smaller set of them."""
    runner, config = worker.model_runner, worker.vllm_config
    # The scheduler must know the graphs, and it can only if it is built in this process afterwards.
    is_with_scheduler = config.parallel_config.distributed_executor_backend == "uni"
    if _is_alone() and is_with_scheduler and captures_whole_steps(config):
        before = Graph.num_captured
        try:
            runner.capture_model()
            return
        except RuntimeError as error:
            shortage = _shortage_in_capture(error)
            captured, cause = Graph.num_captured - before, cause_of(error)
        budget.lower_to(int(_SHARE_TO_KEEP * captured))
        if GraphShapes(config).count > budget.max_graphs(config):
            _end_start(_capture_failure(shortage, captured, cause))
        logger.warning(
            "Capturing graphs ran out of %s after %d of them, so it starts again with at most %d.",
            shortage,
            captured,
            budget.max_graphs(config),
        )
        runner.forget_graphs()
        gc.collect()
    with explaining_shortages():
        runner.capture_model()
