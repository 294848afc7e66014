"""Refuses the speculative settings that vLLM has and our own device cannot honour."""

from typing import get_args

from vllm.config.speculative import MTPModelTypes
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.worker.gpu.spec_decode.speculator_config import get_custom_speculator_config_class

from vllm_ascend_spec.ascend.limits import MAX_DRAFT_TOKENS
from vllm_ascend_spec.ascend.ops.choice import verifies_with_ours
from vllm_ascend_spec.speculation.backend import Settings
from vllm_ascend_spec.speculation.catalog import LOSSLESS_RULES, METHODS, WITH_LOOKUP, Method
from vllm_ascend_spec.speculation.settings import checks


def check_method(method: str) -> None:
    """Refuses a method that has no `Proposer`, since our runner takes nothing else.

    The proposer may be ours, or one that another package has registered.
    """
    if method in METHODS:
        return
    from vllm_ascend_spec.speculation.proposer import Proposer  # This imports the runner.

    config = get_custom_speculator_config_class(method)
    if config and issubclass(resolve_obj_by_qualname(config.speculator_class), Proposer):
        return
    hint = checks.did_you_mean(method, get_args(MTPModelTypes))
    if checks.vllm_has(method):
        hint = " Beside vllm-ascend, it steers any method of that platform's: see docs/guest.md."
    raise ValueError(
        f"vllm-ascend-spec does not carry the method {method!r}. It has: {', '.join(Method)}.{hint}"
    )


def check_length(k: int) -> None:
    checks.check_length(k)
    if k > MAX_DRAFT_TOKENS:
        raise ValueError(
            f"num_speculative_tokens is {k}, but Ascend verifies at most {MAX_DRAFT_TOKENS} "
            f"draft tokens a step. Give 1 to {MAX_DRAFT_TOKENS}."
        )


def check_settings(settings: Settings) -> None:
    unread = checks.check(settings)
    if "num_speculative_tokens" in settings:
        check_length(settings["num_speculative_tokens"])
    if settings.get(WITH_LOOKUP) and not verifies_with_ours():
        raise ValueError(f"{WITH_LOOKUP} needs our own kernels. Unset ASCEND_SPEC_KERNELS.")
    if unread:
        raise ValueError(f"vllm-ascend-spec cannot honour {unread[0]} on this device. Remove it.")
    if (rule := settings.get("rejection_sample_method", "standard")) not in LOSSLESS_RULES:
        raise ValueError(
            f"rejection_sample_method is {rule!r}, but vllm-ascend-spec has only the lossless "
            f"ones. Use {' or '.join(map(repr, LOSSLESS_RULES))}."
        )
