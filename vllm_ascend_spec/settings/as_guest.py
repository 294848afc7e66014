"""The settings of a guest. The platform judges them: what it would serve, we do not refuse."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from vllm_ascend_spec.catalog.methods import OUR_DRAFTERS, Method
from vllm_ascend_spec.device import detect
from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.settings import checks, drafters, sources


def settle(args: Any, create: Callable[..., Any], target: Any, parallel: Any) -> Any:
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
    if "method" not in settings and (method := drafters.method_that_vllm_misses(settings)):
        settings["method"] = method
    method = settings.get("method")
    if method == Method.MLP_SPECULATOR:
        checks.check(settings, on_our_device=False)
        drafters.fit_to_target(settings, target, parallel)
    elif detect.landlord() != detect.VLLM_ASCEND:  # its attention serves only its own drafters
        with suppress(ValueError):
            settings = _with_our_drafter_if_needed(dict(settings), target, parallel) or settings
    try:
        return create(settings)
    except ValueError:
        if method is None or checks.vllm_has(method):
            raise
        raise checks.unknown_method(method, on_our_device=False) from None


def _with_our_drafter_if_needed(
    settings: dict[str, Any], target: Any, parallel: Any
) -> dict[str, Any] | None:
    method = settings["method"] = drafters.choose_method(settings)
    if method not in OUR_DRAFTERS or not drafters.is_unlike_target(settings, target, parallel):
        return None
    drafters.fit_to_target(settings, target, parallel)
    return settings | {"method": OUR_DRAFTERS[method]}
