"""Resolves the speculative settings for our own device, and refuses what it could not serve."""

from dataclasses import replace
from typing import TYPE_CHECKING

from vllm.config import ModelConfig, ParallelConfig, SpeculativeConfig

from vllm_ascend_spec.ascend import refusals, runtime
from vllm_ascend_spec.ascend.attention.table import PAGED, kind_of
from vllm_ascend_spec.ascend.checkpoint import accounting
from vllm_ascend_spec.ascend.hidden_states import settings as hidden_states
from vllm_ascend_spec.ascend.limits import MAX_DRAFT_TOKENS
from vllm_ascend_spec.ascend.settings import block_heads, checks, formats, mtp
from vllm_ascend_spec.ascend.transfer import settings as transfer
from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.speculation.backend import CreateSpeculativeConfig, Settings
from vllm_ascend_spec.speculation.catalog import (
    METHODS,
    Method,
)
from vllm_ascend_spec.speculation.checkpoint import files
from vllm_ascend_spec.speculation.methods.block import candidates
from vllm_ascend_spec.speculation.methods.eagle.config import (
    check_aux_layer_ids,
    note_optional_weights,
    resolve_aux_layer_ids,
)
from vllm_ascend_spec.speculation.scheduler.names import is_foreign_scheduler
from vllm_ascend_spec.speculation.settings import drafters, our_options, refusal, sources

if TYPE_CHECKING:
    from vllm.engine.arg_utils import EngineArgs

_ANOTHER_SCHEDULER = (
    "--scheduler-cls cannot be combined with speculation, which needs its own scheduler for the "
    "draft length and the metrics. Drop one of the two."
)


def create_speculative_config(
    args: "EngineArgs",
    create: CreateSpeculativeConfig,
    target: ModelConfig,
    parallel: ParallelConfig,
) -> SpeculativeConfig | None:
    """Returns the speculative config, or None, and adapts the flags to the model's attention.

    It also runs without speculation, as the last hook that sees which flags the user has set.
    """
    transfer.resolve_args(args)
    attention = kind_of(target)
    if attention is not PAGED:  # Its hooks read sizes from the config, which must be sound.
        refusals.check_model(target, is_drafter=False)
    attention.adapt_model_config(target)
    spec = _resolve_speculation(args, create, target, parallel)
    if spec is not None and spec.method == Method.MTP:
        attention.adapt_model_config(spec.draft_model_config)
    elif spec is not None and spec.method == Method.DRAFT_MODEL:
        kind_of(spec.draft_model_config).adapt_model_config(spec.draft_model_config)
    with refusal.independent_check():
        attention.resolve_args(args, target, parallel, spec)
    return spec


def _resolve_speculation(
    args: "EngineArgs",
    create: CreateSpeculativeConfig,
    target: ModelConfig,
    parallel: ParallelConfig,
) -> SpeculativeConfig | None:
    settings = sources.gather(args)
    target_format = formats.resolve(target)
    # Otherwise vLLM schedules a pipeline's draft tokens before the token that they follow has come.
    needs_async = settings is not None and parallel.pipeline_parallel_size > 1
    if args.async_scheduling is None and runtime.current().optimizes_for_cpu and not needs_async:
        # A CPU has nothing to overlap a step with, and a step scheduled ahead may be wasted.
        args.async_scheduling = False
    if args.additional_config:
        logger.warning(
            "Nothing in vllm-ascend-spec reads --additional-config (%s). Those of vllm-ascend's "
            "keys act only where it has the device: see docs/guest.md.",
            ", ".join(map(str, args.additional_config)),
        )
    hidden_states.check_connector(args, settings)
    if settings is None:
        return None
    if settings.get("method") == hidden_states.METHOD:
        return hidden_states.resolve(args, create, settings, target, target_format, parallel)

    if settings.get("method") in mtp.SPELLINGS:
        settings["method"] = Method.MTP.value
    method = settings.get("method", Method.DRAFT_MODEL)  # The checkpoint may yet name another.
    checks.check_method(method)
    weights = None
    if method in METHODS and METHODS[method].record.has_weights:
        try:
            weights = _find_weights(settings, args, target, parallel)
        except ValueError:
            refusal.collect(checks.problems(settings))
            raise
    checks.check_settings(settings)
    if is_foreign_scheduler(args.scheduler_cls):
        refusal.raise_first([_ANOTHER_SCHEDULER])

    spec: SpeculativeConfig = create(settings)
    checks.check_length(spec.num_speculative_tokens)  # vLLM may have given it a default.
    with refusal.independent_check():
        drafters.check_fit(spec)
    with refusal.independent_check():
        formats.resolve_drafter(spec, target_format, weights)
        _check_weights(spec, weights)
    with refusal.independent_check():
        _store_our_options(spec, settings)
    return spec


def _find_weights(
    settings: Settings, args: "EngineArgs", target: ModelConfig, parallel: ParallelConfig
) -> files.Weights | None:
    """Reads the drafter's checkpoint, and completes the settings from it."""
    drafters.find_subfolder(settings, target, args.download_dir)
    weights = None
    if "model" in settings:
        config = drafters.read_config(settings, target)
        load_config = files.draft_load_config(settings, args)
        weights = files.read(settings["model"], settings.get("revision"), load_config)
        has_mtp_layer = mtp.is_for(target, config, weights)
        if has_mtp_layer and settings.setdefault("method", Method.MTP.value) == Method.MTP:
            weights = None  # A weight of an MTP layer may be named like an EAGLE head's.
        if settings.get("method") != Method.MTP:
            kind_of(config).check_as_draft_model(settings["model"])
            transfer.keep_drafter_whole(settings, args, target)
        block_heads.refuse_variants(settings, config)
        drafters.prepare(settings, config, weights, parallel)
        sources.complete_length(settings, drafters.stated_length(settings, config))
    return mtp.prepare(settings, args, target) if settings.get("method") == Method.MTP else weights


def _check_weights(spec: SpeculativeConfig, weights: files.Weights | None) -> None:
    """Completes a head's config, and checks that the drafter's checkpoint can be loaded whole."""
    drafter = spec.draft_model_config
    num_layers = spec.target_model_config.get_total_num_hidden_layers()
    if spec.method in drafters.EAGLE_METHODS:
        note_optional_weights(drafter.hf_config, weights)
    if spec.method == Method.EAGLE3:
        resolve_aux_layer_ids(drafter.hf_config, num_layers)
    if spec.method in (Method.EAGLE3, *drafters.BLOCK_METHODS):
        check_aux_layer_ids(spec, num_layers)
    if weights is not None:
        refusals.check_model(drafter, is_drafter=True)
        accounting.Checkpoint(drafter, spec).account_for(weights)


def _store_our_options(spec: SpeculativeConfig, settings: Settings) -> None:
    """Stores the `SpecConfig` in vLLM's speculative config."""
    ours = our_options.read(spec, settings)
    if problem := candidates.list_problem(spec, ours.draft_vocabulary):
        raise ValueError(f"{problem} List more tokens.")
    if ours.outdrafts_the_drafter:
        # vLLM sizes its buffers by this, and a lookup drafts as many tokens as can be verified.
        spec.num_speculative_tokens = MAX_DRAFT_TOKENS
    replace(ours, max_k=spec.num_speculative_tokens).store_in(spec)
