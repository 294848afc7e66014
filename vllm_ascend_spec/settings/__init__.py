"""Reads the speculative settings from wherever they were given, and checks them early."""

from collections.abc import Callable
from functools import cache
from typing import Any

from vllm.v1.worker.gpu.spec_decode.speculator_config import (
    get_custom_speculator_config_class,
    register_speculative_method,
)

from vllm_ascend_spec import device, guest, models, upstream
from vllm_ascend_spec.catalog.control import (
    SEVERAL_SCHEDULERS,
    Control,
    control_of,
    first_hazard,
    take_control,
)
from vllm_ascend_spec.catalog.methods import (
    ADAPTIVE_LENGTH,
    ALIAS,
    METHODS,
    Method,
    config_class_of,
    method_of,
)
from vllm_ascend_spec.graphs.lengths import record_sizes, with_each_length
from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.settings import as_guest, checks, drafters, sources


@cache
def install() -> None:
    upstream.wrap_engine_args(_create_speculative_config, _finish)
    upstream.wrap_decode_query_lens(with_each_length)
    models.register(on_our_device=device.is_active())
    for name, method in METHODS.items():
        if not checks.vllm_has(name):
            register_speculative_method(name, config_class_of(method))
        elif device.is_active():
            upstream.replace_builtin_method(name, config_class_of(method))
        elif method.record.has_weights:
            register_speculative_method(ALIAS + name, config_class_of(method))
    if device.is_active():
        upstream.allow_mixed_pages_in_one_group()


def _create_speculative_config(
    args: Any, original: Callable[..., Any], target: Any, parallel: Any
) -> Any:
    def create(settings: dict[str, Any] | None = None) -> Any:
        if settings is None:
            return original(args, target, parallel)
        sources.hand_over(args, {k: v for k, v in settings.items() if k != ADAPTIVE_LENGTH})
        try:
            return original(args, target, parallel)
        finally:
            sources.hand_over(args, settings)  # with our own key, for `_place_scheduler`

    settle = _settle if device.is_active() else as_guest.settle
    return settle(args, create, target, parallel)


def _finish(args: Any, vllm_config: Any) -> None:
    """Runs once, in the user's process. A platform's hooks run again in every worker."""
    if device.is_active():
        captures_graphs = vllm_config.compilation_config.cudagraph_mode.has_full_cudagraphs()
        for change in device.current().prepare_process(captures_graphs):
            logger.warning(change)
    if vllm_config.speculative_config is not None:
        _place_scheduler(args, vllm_config)


def _place_scheduler(args: Any, vllm_config: Any) -> None:
    adaptive = args.speculative_config.get(ADAPTIVE_LENGTH, True)
    if device.is_active():
        take_control(vllm_config, adaptive, first_hazard(SEVERAL_SCHEDULERS, vllm_config))
    else:
        guest.join(vllm_config, adaptive)
    if control_of(vllm_config) is Control.TUNES:
        record_sizes(vllm_config)


def _require_ours(method: str) -> None:
    if method in METHODS:
        return
    from vllm.utils.import_utils import resolve_obj_by_qualname

    from vllm_ascend_spec.proposers import Proposer

    config = get_custom_speculator_config_class(method)
    if config is None or not issubclass(resolve_obj_by_qualname(config.speculator_class), Proposer):
        raise checks.unknown_method(method, on_our_device=True)


def _settle(args: Any, create: Callable[..., Any], target: Any, parallel: Any) -> Any:
    if args.async_scheduling is None and device.current().takes_short_cuts:
        # There is nothing to overlap a step with, and a step scheduled ahead may be wasted.
        # This is the one place that still sees whether the user chose.
        args.async_scheduling = False
    settings = sources.gather(args)
    if settings is None:
        return None
    method = settings.get("method", Method.DRAFT_MODEL)  # or what vLLM finds the drafter to be
    _require_ours(method)
    if "model" in settings and method in METHODS and METHODS[method].record.has_weights:
        drafters.prepare(settings, target, parallel)
    checks.check(settings, on_our_device=True)
    if args.scheduler_cls not in (None, *(control.value for control in Control)):
        raise ValueError(
            "--scheduler-cls cannot be combined with speculation, which needs its own scheduler "
            "for the draft length and the metrics. Drop one of the two."
        )
    config = create(settings)
    # The checkpoint may have supplied the method and the length.
    _require_ours(method_of(config))
    checks.check_length(config.num_speculative_tokens, on_our_device=True)
    drafters.check_fit(config)
    return config
