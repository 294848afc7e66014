"""Fixes the draft length at start-up if the installed recurrent kernels cannot follow it.

Each worker probes before it loads the model, and the engine asks them before it builds its
scheduler. After a failure, both go on as if the configuration itself had fixed the length.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from vllm.config import VllmConfig

from vllm_ascend_spec.guest import models
from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.speculation.config import LengthControl, length_control, spec_config
from vllm_ascend_spec.speculation.ranks import from_all_ranks

if TYPE_CHECKING:
    from vllm.v1.executor import Executor
    from vllm.v1.worker.worker_base import WorkerBase


def is_needed(config: VllmConfig) -> bool:
    """Tells whether a draft may get shorter in a model with a recurrent state."""
    may_change = length_control(config) not in (None, LengthControl.COUNTED)
    return may_change and models.is_recurrent(config.model_config)


def probe(config: VllmConfig, device: torch.device) -> None:
    """Runs in every worker, before anything has been built for a changing length."""
    if not is_needed(config):
        return
    # Machines may differ in their kernels, and ranks that share experts must all decide alike.
    faults = from_all_ranks(_fault(config, device))
    if reason := next(filter(None, faults), None):
        _fix_length(config, reason)
        logger.warning_once("vllm-ascend-spec: %s", spec_config(config).describe_length())


def follow_the_workers(executor: "Executor") -> None:
    """Runs in the engine, whose configuration may be a copy of the workers'."""
    if is_needed(executor.vllm_config) and (reason := executor.collective_rpc(_reason_of)[0]):
        _fix_length(executor.vllm_config, reason)


def _reason_of(worker: "WorkerBase") -> str | None:
    return spec_config(worker.vllm_config).fixed_length_reason


def _fault(config: VllmConfig, device: torch.device) -> str | None:
    from vllm_ascend_spec.guest.recurrent_kernels import Layer, wrong_operators

    try:
        wrong = " and ".join(wrong_operators(Layer.of(config), device))
    except Exception as error:  # A release may refuse the call, and the server must still start.
        return f"the probe of fla_npu's recurrent kernels raised {error!r:.200}"
    if not wrong:
        return None
    return f"a shorter draft gives wrong results in fla_npu's {wrong}. Upgrade that package"


def _fix_length(config: VllmConfig, reason: str) -> None:
    ours = spec_config(config)
    fixed = replace(ours, length_control=LengthControl.COUNTED, fixed_length_reason=reason)
    fixed.store_in(config.speculative_config)
    # vLLM resolves the configuration again, and refuses sizes for graphs that it will not capture.
    config.compilation_config.cudagraph_capture_sizes = list(ours.platform_capture_sizes)
