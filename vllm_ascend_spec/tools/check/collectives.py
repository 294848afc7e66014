"""Checks collectives between two devices: on HCCL for NPUs, or the platform's own backend."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import distributed, multiprocessing
from vllm.platforms import current_platform

from vllm_ascend_spec.tools.check import Finding, attempt, require
from vllm_ascend_spec.tools.check.isolation import run_isolated
from vllm_ascend_spec.tools.engine_process import launcher

_DEADLINE_SECONDS = 300  # a broken link hangs, and HCCL's own timeout is half an hour


def _count_devices() -> int:
    if current_platform.device_type == "cpu":  # on the CPU back end, a device is a worker process
        return len(os.environ.get(current_platform.device_control_env_var, "0").split(","))
    module: Any = torch.get_device_module(current_platform.device_type)
    return module.device_count()


def has_two_devices() -> bool:
    return _count_devices() >= 2


def _run_collectives(rank: int, store_path: str) -> None:
    """Runs each collective as one of two ranks, and checks its result."""
    device = torch.device(current_platform.device_type, rank)
    current_platform.set_device(device)
    backend = current_platform.dist_backend
    distributed.init_process_group(backend, f"file://{store_path}", world_size=2, rank=rank)
    local = torch.full((1024,), rank + 1, dtype=torch.bfloat16).to(device)
    gathered = local.new_empty(2 * len(local))
    distributed.all_gather_into_tensor(gathered, local)
    distributed.all_reduce(local)
    scattered = torch.empty_like(local)
    distributed.reduce_scatter_tensor(scattered, gathered.clone())
    require(gathered.cpu().tolist() == [1] * 1024 + [2] * 1024, "all-gather gave wrong values")
    require(local.cpu().tolist() == [3] * 1024, "all-reduce gave a wrong sum")
    require(scattered.cpu().tolist() == [2 * rank + 2] * 1024, "reduce-scatter gave a wrong sum")
    distributed.destroy_process_group()


def _check_two_ranks() -> str:
    with tempfile.TemporaryDirectory() as folder:
        try:
            multiprocessing.spawn(_run_collectives, (f"{folder}/store",), nprocs=2)
        except multiprocessing.ProcessRaisedException as error:
            # The message is the rank's whole traceback, whose last line has the cause.
            raise RuntimeError(str(error).strip().splitlines()[-1]) from None
    return "all-reduce, all-gather and reduce-scatter are right on two devices"


def findings(environment: Mapping[str, str]) -> Iterator[Finding]:
    remedy = (
        "Serve on one device. On Ascend, check the links with `npu-smi info -t topo`, and that a "
        "container has each /dev/davinci device and enough shared memory."
    )
    name = f"collectives ({current_platform.dist_backend})"
    check = partial(run_isolated, launcher(environment), _DEADLINE_SECONDS, _check_two_ranks)
    yield attempt(name, remedy, check)
