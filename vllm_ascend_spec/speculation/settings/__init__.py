"""Reads the speculative settings from wherever they were given, and checks them early."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any

from vllm.v1.worker.gpu.spec_decode.speculator_config import (
    get_custom_speculator_config_class,
    register_speculative_method,
)

from vllm_ascend_spec import guest, upstream
from vllm_ascend_spec.ascend import models, quantization, refusals, runtime
from vllm_ascend_spec.ascend.attention.recurrent import kind as recurrent
from vllm_ascend_spec.ascend.checkpoint import accounting
from vllm_ascend_spec.ascend.families import is_recurrent
from vllm_ascend_spec.ascend.limits import MAX_DRAFT_TOKENS
from vllm_ascend_spec.ascend.settings import failures, formats, mtp
from vllm_ascend_spec.guest import hazards
from vllm_ascend_spec.guest import settings as as_guest
from vllm_ascend_spec.logs import logger, refusing_plainly
from vllm_ascend_spec.speculation.catalog import (
    ADAPTIVE_LENGTH,
    ALIAS,
    DRAFTER_OPTIONS,
    LATE_OPTIONS,
    METHODS,
    SHARE_REPLIES,
    Method,
    config_class_of,
)
from vllm_ascend_spec.speculation.checkpoint import files
from vllm_ascend_spec.speculation.config import (
    SEVERAL_SCHEDULERS,
    Control,
    changes_length,
    control_of,
    first_hazard,
    take_control,
)
from vllm_ascend_spec.speculation.frontend import install as front_end
from vllm_ascend_spec.speculation.lookup.predicted_tokens import make_room_for_lookups
from vllm_ascend_spec.speculation.methods.eagle import config as eagle_heads
from vllm_ascend_spec.speculation.scheduler.lengths import record_sizes, with_each_length
from vllm_ascend_spec.speculation.settings import (
    checks,
    draft_vocabulary,
    drafters,
    overrides,
    sharing,
    sources,
    warnings,
)


@cache
def install() -> None:
    upstream.wrap_engine_args(_create_speculative_config, _resolve)
    overrides.install()
    warnings.silence_warnings_about_us(on_our_device=runtime.is_active())
    upstream.wrap_decode_query_lens(with_each_length)
    models.register(on_our_device=runtime.is_active())
    for name, method in METHODS.items():
        if not checks.vllm_has(name):
            register_speculative_method(name, config_class_of(method))
        elif runtime.is_active():
            upstream.replace_builtin_method(name, config_class_of(method))
        elif method.record.drafts_for_a_guest:
            register_speculative_method(ALIAS + name, config_class_of(method))
    if runtime.is_active():
        quantization.register()
        failures.note_failures()


def _create_speculative_config(
    args: Any, original: Callable[..., Any], target: Any, parallel: Any
) -> Any:
    def create(settings: dict[str, Any] | None = None) -> Any:
        if settings is None:
            return original(args, target, parallel)
        sources.hand_over(args, _for_vllm(settings))
        try:
            return original(args, target, parallel)
        finally:
            sources.hand_over(args, settings)  # with our own keys, for `_place_scheduler`

    settle = _settle if runtime.is_active() else as_guest.settle
    with refusing_plainly():
        return settle(args, create, target, parallel)


def _for_vllm(settings: dict[str, Any]) -> dict[str, Any]:
    theirs = {key: value for key, value in settings.items() if key not in LATE_OPTIONS}
    given = {key: theirs.pop(key) for key in DRAFTER_OPTIONS if key in theirs}
    if options := {key: value for key, value in given.items() if value}:
        if not runtime.is_active():
            raise ValueError(
                f"{next(iter(options))} needs vllm-ascend-spec's own device, and here it is a "
                "guest. Remove the setting, or see docs/install.md."
            )
        theirs["speculator_options"] = options
    return theirs


def _resolve(args: Any, original: Callable[[], Any]) -> Any:
    """Runs once, in the user's process. A platform's hooks run again in every worker."""
    from vllm.engine.arg_utils import AsyncEngineArgs

    with (
        refusing_plainly() if runtime.is_active() else nullcontext(),
        refusals.naming_missing_packages(),
    ):
        args.hf_overrides = overrides.normalize(args.hf_overrides)
        vllm_config = original()
        if runtime.is_active():
            accounting.check_target(vllm_config)
    front_end.install(vllm_config, serves=isinstance(args, AsyncEngineArgs))
    if runtime.is_active():
        failures.end_with_the_cause()
        captures_graphs = vllm_config.compilation_config.cudagraph_mode.has_full_cudagraphs()
        for change in runtime.current().prepare_process(captures_graphs):
            logger.warning(change)
    if vllm_config.speculative_config is not None:
        _place_scheduler(args, vllm_config)
        # Our scheduler tells the worker each request's salt, and our code in the worker applies it.
        is_extended = runtime.is_active() or hazards.has_known_worker(vllm_config)
        salts_hold = is_extended and control_of(vllm_config) is not None
        with refusing_plainly():
            sharing.settle(vllm_config, args.speculative_config.get(SHARE_REPLIES), salts_hold)
    return vllm_config


def _place_scheduler(args: Any, vllm_config: Any) -> None:
    adaptive = args.speculative_config.get(ADAPTIVE_LENGTH, True)
    if runtime.is_active():
        take_control(vllm_config, adaptive, first_hazard(SEVERAL_SCHEDULERS, vllm_config))
    else:
        guest.join(vllm_config, adaptive)
    if changes_length(vllm_config):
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
    if not is_recurrent(target):
        return _settle_speculation(args, create, target, parallel)
    refusals.check_model(target, is_drafter=False)
    recurrent.drop_image_positions(target)
    config = _settle_speculation(args, create, target, parallel)
    if config is not None and config.method == Method.MTP:
        recurrent.drop_image_positions(config.draft_model_config)
    recurrent.settle(args, target, parallel, config)
    return config


def _settle_speculation(args: Any, create: Callable[..., Any], target: Any, parallel: Any) -> Any:
    settings = sources.gather(args)
    layout = formats.settle(target)
    # Without it, vLLM schedules a pipeline's drafts before the token that they follow has come.
    needs_async = settings is not None and parallel.pipeline_parallel_size > 1
    if args.async_scheduling is None and runtime.current().optimizes_for_cpu and not needs_async:
        # There is nothing to overlap a step with, and a step scheduled ahead may be wasted.
        # This is the one place that still sees whether the user chose.
        args.async_scheduling = False
    if args.additional_config:
        logger.warning(
            "Nothing in vllm-ascend-spec reads --additional-config (%s). Those of vllm-ascend's "
            "keys act only where it has the device: see docs/guest.md.",
            ", ".join(map(str, args.additional_config)),
        )
    if settings is None:
        return None
    if settings.get("method") in mtp.SPELLINGS:
        settings["method"] = Method.MTP.value
    method = settings.get("method", Method.DRAFT_MODEL)  # or what the drafter is found to be
    _require_ours(method)
    found = None
    if method in METHODS and METHODS[method].record.has_weights:
        found = _find_weights(settings, args, target, parallel)
    checks.check(settings, on_our_device=True)
    if args.scheduler_cls not in (None, *(control.value for control in Control)):
        raise ValueError(
            "--scheduler-cls cannot be combined with speculation, which needs its own scheduler "
            "for the draft length and the metrics. Drop one of the two."
        )
    config = create(settings)
    checks.check_length(config.num_speculative_tokens, on_our_device=True)  # or its default
    drafters.check_fit(config)
    formats.settle_drafter(config, layout, found)
    _check_weights(config, found)
    draft_vocabulary.settle(config)
    make_room_for_lookups(config, MAX_DRAFT_TOKENS)
    return config


def _find_weights(
    settings: dict[str, Any], args: Any, target: Any, parallel: Any
) -> files.Weights | None:
    drafters.find_subfolder(settings, target, args.download_dir)
    found = None
    if "model" in settings:
        drafter = drafters.read_config(settings, target)
        load_config = files.drafters_load_config(settings, args)
        found = files.read(settings["model"], settings.get("revision"), load_config)
        has_layer = mtp.is_for(target, drafter, found)
        if has_layer and settings.setdefault("method", Method.MTP.value) == Method.MTP:
            found = None  # a weight of such a layer may be named like an EAGLE head's
        recurrent.refuse_as_draft_model(settings, drafter)
        drafters.prepare(settings, drafter, found, parallel)
        sources.complete_length(settings, drafters.stated_length(settings, drafter))
    return mtp.prepare(settings, args, target) if settings.get("method") == Method.MTP else found


def _check_weights(spec: Any, found: files.Weights | None) -> None:
    drafter, depth = spec.draft_model_config, spec.target_model_config.get_total_num_hidden_layers()
    if spec.method in drafters.EAGLES:
        eagle_heads.follow_weights(drafter.hf_config, found)
    if spec.method == Method.EAGLE3:
        eagle_heads.name_layers(drafter.hf_config, depth)
    if spec.method in (Method.EAGLE3, *drafters.BLOCKS):
        eagle_heads.check_layers(spec, depth)
    if found is not None:
        refusals.check_model(drafter, is_drafter=True)
        accounting.Checkpoint(drafter, spec).account_for(found)
