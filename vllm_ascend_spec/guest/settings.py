"""Resolves a guest's speculative settings. We refuse nothing that the platform would serve."""

from contextlib import suppress
from typing import TYPE_CHECKING, get_args

from vllm.config import ModelConfig, ParallelConfig, SpeculativeConfig
from vllm.config.speculative import SpeculativeMethod

from vllm_ascend_spec import detection
from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.speculation.backend import CreateSpeculativeConfig, Settings
from vllm_ascend_spec.speculation.catalog import (
    GUEST_PREFIX,
    Method,
    record_of,
)
from vllm_ascend_spec.speculation.methods.eagle.config import resolve_aux_layer_ids
from vllm_ascend_spec.speculation.settings import checks, drafters, our_options, sources

if TYPE_CHECKING:
    from vllm.engine.arg_utils import EngineArgs


def create_speculative_config(
    args: "EngineArgs",
    create: CreateSpeculativeConfig,
    target: ModelConfig,
    parallel: ParallelConfig,
) -> SpeculativeConfig | None:
    """Gathers and completes the settings, and has vLLM's `create` build its config from them.

    Returns None if speculation is off.
    """
    try:
        settings = sources.gather(args, on_stray_variable=logger.warning)
    except ValueError as our_error:
        # vLLM may accept flags that we cannot read. Our error is shown only if it refuses them too.
        try:
            config = create()
        except (ValueError, TypeError, AttributeError):
            raise our_error from None
        if config is None:
            logger.warning("Speculation is off. %s", our_error)
        return config
    if settings is None:
        return None
    if "model" in settings:
        _complete_from_checkpoint(settings, target)
    config = _create(settings, create, target, parallel)
    if config.method == Method.EAGLE3:
        depth = target.get_total_num_hidden_layers()
        resolve_aux_layer_ids(config.draft_model_config.hf_config, depth)
    our_options.read(config, settings).store_in(config)
    return config


def _complete_from_checkpoint(settings: Settings, target: ModelConfig) -> None:
    """Fills in the method and the draft length where the drafter's checkpoint states them."""
    length = None
    if not settings.keys() >= {"method", "num_speculative_tokens"}:
        with suppress(ValueError):
            drafter = drafters.read_config(settings, target)
            if head := drafters.method_of_head(drafter):
                settings.setdefault("method", head)
            length = drafters.stated_length(settings, drafter)
    sources.complete_length(settings, length)


def _create(
    settings: Settings,
    create: CreateSpeculativeConfig,
    target: ModelConfig,
    parallel: ParallelConfig,
) -> SpeculativeConfig:
    """Builds the config for the platform's own speculator, unless only ours can run the drafter."""
    method = settings.get("method")
    if method == Method.MLP_SPECULATOR:
        checks.check(settings)
        return _with_our_drafter(settings, "", create, target, parallel)
    # The attention of vllm-ascend serves only its own drafters.
    if "model" in settings and detection.platform_name() != detection.VLLM_ASCEND:
        with suppress(ValueError):
            if needed := _method_for_our_drafter(settings, create, target, parallel):
                own = settings | {"method": needed}
                return _with_our_drafter(own, GUEST_PREFIX, create, target, parallel)
    try:
        return create(settings)
    except ValueError:
        if method is None or checks.vllm_has(method):
            raise
        hint = checks.did_you_mean(method, get_args(SpeculativeMethod))
        raise ValueError(
            f"Neither vLLM nor vllm-ascend-spec has the method {method!r}.{hint}"
        ) from None


def _method_for_our_drafter(
    settings: Settings,
    create: CreateSpeculativeConfig,
    target: ModelConfig,
    parallel: ParallelConfig,
) -> str | None:
    """Returns the method's name if our proposer should run the drafter, and otherwise None.

    Ours is needed where vLLM's own speculator would refuse the drafter, or would cut the server's
    context to the drafter's.
    """
    try:
        theirs: SpeculativeConfig = create(settings | {"draft_tensor_parallel_size": 1})
    except ValueError:  # For example, vLLM refuses a vocabulary that differs only by padding.
        method = settings.get("method", Method.DRAFT_MODEL.value)
        fits = False
    else:
        method = theirs.method
        context = theirs.speculator_config.max_model_len
        fits = (theirs.max_model_len or context or target.max_model_len) >= target.max_model_len
        text_config = theirs.draft_model_config.hf_text_config
        fits &= drafters.splits(text_config, parallel.tensor_parallel_size)
    record = record_of(method)
    return method if not fits and record and record.drafts_for_a_guest else None


def _with_our_drafter(
    settings: Settings,
    alias: str,
    create: CreateSpeculativeConfig,
    target: ModelConfig,
    parallel: ParallelConfig,
) -> SpeculativeConfig:
    """Builds the config for our proposer, which is registered with the prefix `alias`."""
    if "model" in settings:
        drafters.prepare(settings, drafters.read_config(settings, target), None, parallel)
    config = create(settings | {"method": alias + settings["method"]})
    drafters.check_fit(config)
    return config
