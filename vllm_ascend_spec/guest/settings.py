"""The settings of a guest. The platform judges them: what it would serve, we do not refuse."""

from contextlib import suppress
from typing import Any, get_args

from vllm.config import SpeculativeConfig
from vllm.config.speculative import SpeculativeMethod

from vllm_ascend_spec import detection
from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.speculation.backend import CreateSpeculativeConfig
from vllm_ascend_spec.speculation.catalog import ALIAS, DRAFTER_OPTIONS, Method, record_of
from vllm_ascend_spec.speculation.methods.eagle.config import resolve_aux_layer_ids
from vllm_ascend_spec.speculation.settings import checks, drafters, sources


def create_speculative_config(
    args: Any, create: CreateSpeculativeConfig, target: Any, parallel: Any
) -> Any:
    """`create(settings)` is vLLM's own. Without settings, it reads the flags as they were given."""
    try:
        settings = sources.gather(args, on_stray_variable=logger.warning)
    except ValueError as ours:
        try:
            config = create()
        except (ValueError, TypeError, AttributeError):
            raise ours from None
        if config is None:
            logger.warning("Speculation is off. %s", ours)
        return config
    if settings is None:
        return None
    for key in DRAFTER_OPTIONS:
        if settings.get(key):
            raise ValueError(
                f"{key} needs vllm-ascend-spec's own device, and here it is a guest. Remove the "
                "setting, or see docs/install.md."
            )
    if "model" in settings:
        _complete_from_checkpoint(settings, target)
    config = _create(settings, create, target, parallel)
    if config.method == Method.EAGLE3:
        depth = target.get_total_num_hidden_layers()
        resolve_aux_layer_ids(config.draft_model_config.hf_config, depth)
    return config


def _complete_from_checkpoint(settings: dict[str, Any], target: Any) -> None:
    length = None
    if not settings.keys() >= {"method", "num_speculative_tokens"}:
        with suppress(ValueError):
            drafter = drafters.read_config(settings, target)
            if head := drafters.method_of_head(drafter):
                settings.setdefault("method", head)
            length = drafters.stated_length(settings, drafter)
    sources.complete_length(settings, length)


def _create(
    settings: dict[str, Any], create: CreateSpeculativeConfig, target: Any, parallel: Any
) -> Any:
    method = settings.get("method")
    if method == Method.MLP_SPECULATOR:
        checks.check(settings)
        return _with_our_drafter(settings, "", create, target, parallel)
    # The attention of vllm-ascend serves only its own drafters.
    if "model" in settings and detection.platform_name() != detection.VLLM_ASCEND:
        with suppress(ValueError):
            if needed := _method_for_our_drafter(settings, create, target, parallel):
                own = settings | {"method": needed}
                return _with_our_drafter(own, ALIAS, create, target, parallel)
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
    settings: dict[str, Any], create: CreateSpeculativeConfig, target: Any, parallel: Any
) -> str | None:
    """The method, if vLLM's own speculator would refuse the drafter or cut the server's context."""
    try:
        theirs: SpeculativeConfig = create(settings | {"draft_tensor_parallel_size": 1})
    except ValueError:  # as it does a vocabulary that differs by padding
        method, fits = settings.get("method", Method.DRAFT_MODEL.value), False
    else:
        method, context = theirs.method, theirs.speculator_config.max_model_len
        fits = (theirs.max_model_len or context or target.max_model_len) >= target.max_model_len
        heads = theirs.draft_model_config.hf_text_config
        fits &= drafters.splits(heads, parallel.tensor_parallel_size)
    record = record_of(method)
    return method if not fits and record and record.drafts_for_a_guest else None


def _with_our_drafter(
    settings: dict[str, Any],
    alias: str,
    create: CreateSpeculativeConfig,
    target: Any,
    parallel: Any,
) -> Any:
    if "model" in settings:
        drafters.prepare(settings, drafters.read_config(settings, target), None, parallel)
    config = create(settings | {"method": alias + settings["method"]})
    drafters.check_fit(config)
    return config
