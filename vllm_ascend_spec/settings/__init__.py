"""Reads the speculative settings from wherever they were given, and checks them early."""

from collections.abc import Callable
from functools import cache
from typing import Any

from vllm.v1.worker.gpu.spec_decode.speculator_config import (
    get_custom_speculator_config_class,
    register_speculative_method,
)

from vllm_ascend_spec import device, models, upstream
from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.methods import ADAPTIVE_LENGTH, METHODS, Method
from vllm_ascend_spec.settings import checks, drafters, sources

SCHEDULER = "vllm_ascend_spec.scheduling.scheduler.SpeculationScheduler"


@cache
def install() -> None:
    builtin = dict(METHODS)
    register_speculative_method(Method.MLP_SPECULATOR.value, builtin.pop(Method.MLP_SPECULATOR))
    upstream.replace_builtin_methods(builtin)
    upstream.wrap_speculative_config(_create)
    models.register(on_our_device=device.is_active())
    if device.is_active():
        upstream.allow_mixed_pages_in_one_group()


def _is_ours(method: str) -> bool:
    if method in METHODS:
        return True
    config = get_custom_speculator_config_class(method)
    if config is None:
        return False
    from vllm.utils.import_utils import resolve_obj_by_qualname

    from vllm_ascend_spec.proposers import Proposer

    return issubclass(resolve_obj_by_qualname(config.speculator_class), Proposer)


def _create(args: Any, create: Callable[..., Any], target: Any, parallel: Any) -> Any:
    if args.async_scheduling is None and device.is_active() and device.current().is_synchronous:
        # There is nothing to overlap a step with, and a step scheduled ahead may be wasted.
        # This is the one place that still sees whether the user chose.
        args.async_scheduling = False
    settings = sources.gather(args)
    if settings is None:
        return None
    method = settings["method"] = drafters.choose_method(settings)
    if not _is_ours(method):
        if device.is_active() or not checks.vllm_has(method):
            raise checks.unknown_method(method)
        logger.info("vllm-ascend-spec does not carry method %r, and leaves it to vLLM.", method)
        args.speculative_config = settings
        return create(args, target, parallel)

    checks.check(settings, on_our_device=device.is_active())
    drafters.fit_to_target(settings, target, parallel)
    if args.scheduler_cls not in (None, SCHEDULER):
        raise ValueError(
            "--scheduler-cls cannot be combined with speculation, which needs its own scheduler "
            "for the draft length and the metrics. Drop one of the two."
        )
    if ADAPTIVE_LENGTH in settings:
        own = {ADAPTIVE_LENGTH: settings.pop(ADAPTIVE_LENGTH)}
        settings["speculator_options"] = settings.get("speculator_options", {}) | own
    args.speculative_config, args.scheduler_cls = settings, SCHEDULER
    config = create(args, target, parallel)
    # The checkpoint may have supplied the length.
    checks.check_length(config.num_speculative_tokens, on_our_device=device.is_active())
    return config
