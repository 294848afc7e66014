"""Hooks into how vLLM turns its flags into a `VllmConfig`, and stores the `SpecConfig` in it."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from vllm.config import ModelConfig, ParallelConfig, SpeculativeConfig, VllmConfig
from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

from vllm_ascend_spec import environment, upstream
from vllm_ascend_spec.failures import without_traceback
from vllm_ascend_spec.speculation.backend import Settings, current_backend
from vllm_ascend_spec.speculation.catalog import (
    ADAPTIVE_LENGTH,
    GRAMMAR_DRAFTS,
    METHODS,
    OUR_OPTIONS,
    SHARE_REPLIES,
    config_class_of,
)
from vllm_ascend_spec.speculation.config import LengthControl, changes_length, spec_config
from vllm_ascend_spec.speculation.frontend.install import install_front_end
from vllm_ascend_spec.speculation.methods.mlp.config import register_mlp_speculator
from vllm_ascend_spec.speculation.scheduler.lengths import (
    add_capture_sizes,
    query_lens_for_each_length,
)
from vllm_ascend_spec.speculation.settings import checks, overrides, sharing, sources

if TYPE_CHECKING:
    from vllm.engine.arg_utils import EngineArgs


def install() -> None:
    """Wraps vLLM's resolution of the configuration, and registers our methods and the back end."""
    backend = current_backend()
    upstream.wrap_engine_args(_create_speculative_config, _create_engine_config)
    upstream.wrap_decode_query_lens(query_lens_for_each_length)
    register_mlp_speculator()
    for name, method in METHODS.items():
        if checks.vllm_has(name):
            backend.register_method(name, method)
        else:
            register_speculative_method(name, config_class_of(method))
    backend.install()


def _create_speculative_config(
    args: "EngineArgs",
    original: Callable[..., SpeculativeConfig | None],
    target: ModelConfig,
    parallel: ParallelConfig,
) -> SpeculativeConfig | None:
    """Replaces `EngineArgs.create_speculative_config`, and hands its work to the back end."""

    def create(settings: Settings | None = None) -> SpeculativeConfig | None:
        if settings is None:
            return original(args, target, parallel)
        known_to_vllm = {key: value for key, value in settings.items() if key not in OUR_OPTIONS}
        sources.hand_over(args, known_to_vllm)
        try:
            return original(args, target, parallel)
        finally:
            sources.hand_over(args, settings)  # `_complete_spec_config` reads our keys there.

    with without_traceback():
        return current_backend().create_speculative_config(args, create, target, parallel)


def _create_engine_config(args: "EngineArgs", original: Callable[[], VllmConfig]) -> VllmConfig:
    """Wraps `EngineArgs.create_engine_config`.

    It runs once, in the user's process, whereas a platform's hooks run again in every worker.
    """
    from vllm.engine.arg_utils import AsyncEngineArgs

    def create() -> VllmConfig:
        args.hf_overrides = overrides.normalize(args.hf_overrides)
        return original()

    config = current_backend().create_engine_config(args, create)
    if config.speculative_config is not None:
        with without_traceback():
            _complete_spec_config(config, args.speculative_config)
    install_front_end(config, serves=isinstance(args, AsyncEngineArgs))
    return config


def _complete_spec_config(config: VllmConfig, settings: Settings) -> None:
    """Puts our scheduler in place, and decides what needs the whole resolved configuration."""
    backend = current_backend()
    ours = replace(
        spec_config(config),
        grammar_drafts=settings.get(GRAMMAR_DRAFTS, True),
        share_replies=bool(settings.get(SHARE_REPLIES)),
        platform_capture_sizes=tuple(config.compilation_config.cudagraph_capture_sizes or ()),
    )
    scheduler = backend.scheduler_class(config)
    if scheduler is not None:
        reason = backend.reason_to_fix_length(config)
        control = _length_control(settings.get(ADAPTIVE_LENGTH, True), must_stay_fixed=bool(reason))
        ours = replace(ours, length_control=control, fixed_length_reason=reason)
        config.scheduler_config.scheduler_cls = scheduler
    ours.store_in(config.speculative_config)
    backend.finish_config(config)
    if changes_length(config):
        add_capture_sizes(config)
    # Our scheduler tells the worker each request's salt, and our code in the worker applies it.
    salts_hold = scheduler is not None and backend.capabilities(config).applies_salts
    sharing.resolve(config, salts_hold)


def _length_control(is_adaptive: bool, must_stay_fixed: bool) -> LengthControl:
    if must_stay_fixed:
        return LengthControl.COUNTED
    if is_adaptive:
        return LengthControl.TUNED
    return LengthControl.STEERED if environment.steering() else LengthControl.FIXED
