"""Runs start-up's own code as far as the resolved configuration, and finds all that it refuses."""

import os
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import copy, deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from pydantic import ValidationError
from vllm import AsyncEngineArgs
from vllm.config import VllmConfig
from vllm.entrypoints.common.cli_args import (
    init_parser_plugin,
    validate_api_server_args,
    validate_parsed_serve_args,
)
from vllm.usage.usage_lib import UsageContext

from vllm_ascend_spec import upstream
from vllm_ascend_spec.logs import reason
from vllm_ascend_spec.speculation.backend import Settings
from vllm_ascend_spec.speculation.checkpoint import files
from vllm_ascend_spec.speculation.config import spec_config
from vllm_ascend_spec.speculation.settings import refusal, sources
from vllm_ascend_spec.tools.explain.installation import cannot_import

_UNKNOWN_KEY = ("unexpected_keyword_argument", "extra_forbidden")  # pydantic's types of error
_DELIBERATE = (ValueError, AssertionError, NotImplementedError)


class Refused(Exception):
    """Start-up would end with `error`."""

    def __init__(self, error: Exception) -> None:
        self.error = error

    def __str__(self) -> str:
        words = reason(self.error).strip()
        if isinstance(self.error, StrictDataclassError):
            return f"A config.json has a value that transformers refuses. {' '.join(words.split())}"
        is_a_message = isinstance(self.error, ValueError) and words
        return words if is_a_message else f"{type(self.error).__name__}: {words}"


def resolve(flags: Namespace) -> VllmConfig:
    """Returns the configuration that the engine would run on, or raises `Refused`."""
    with upstream.away_from_the_job(), files.only_local_weights():
        try:
            args = AsyncEngineArgs.from_cli_args(deepcopy(flags))
            config = args.create_engine_config(UsageContext.OPENAI_API_SERVER, flags.headless)
            config.__post_init__()  # The engine's process does this again.
        except ImportError as error:  # It may be only this machine that lacks the package.
            raise ValueError(cannot_import(error)) from None
        except OSError:  # It may be only this machine that lacks the file, or reaches no Hub.
            raise
        except Exception as error:  # Platforms also refuse with assertions and other errors.
            raise Refused(error) from error
    return config


def resolve_with(flags: Namespace, settings: Settings | None) -> VllmConfig:
    """Resolves the flags with these speculative settings, whichever the user has given."""
    flags = copy(flags)
    flags.speculative_config = settings
    flags.spec_method = flags.spec_model = flags.spec_tokens = None
    with upstream.away_from_the_job():  # It restores the variables.
        for name in sources.VARIABLES:
            os.environ.pop(name, None)
        return resolve(flags)


@contextmanager
def supposing(config: VllmConfig, **changes: Any) -> Iterator[None]:
    """Changes fields of a resolved configuration's `SpecConfig` until the block ends."""
    ours = spec_config(config)
    replace(ours, **changes).store_in(config.speculative_config)
    try:
        yield
    finally:
        ours.store_in(config.speculative_config)


def server_refusals(flags: Namespace) -> Iterator[str]:
    """Yields what the HTTP server refuses before it resolves the engine's flags."""
    checks = [validate_parsed_serve_args, init_parser_plugin]
    lacks_a_parser = flags.enable_auto_tool_choice and not flags.tool_call_parser
    if not flags.headless and not lacks_a_parser:  # The first check has said so, and better.
        checks.append(validate_api_server_args)
    for check in checks:
        try:
            check(flags)
        except Exception as error:  # Each check raises its own kind.
            yield str(error.args[0] if isinstance(error, KeyError) else error)


def every_refusal(flags: Namespace, first: Refused) -> tuple[list[str], bool]:
    """Returns the refusals of flags that start-up ended with `first`, and whether that is all.

    Start-up can go on past a row of our tables and past an unknown key of --additional-config.
    Anything else ends it, and then the rest of the flags are tried without speculation.
    """
    flags = deepcopy(flags)
    with refusal.collecting() as found:
        is_complete = _collect_refusals(flags, found, resolve)
        if not is_complete:
            _collect_refusals(flags, found, partial(resolve_with, settings=None))
    return list(dict.fromkeys(found)) or [str(first)], is_complete


def _collect_refusals(
    flags: Namespace, found: list[str], attempt: Callable[[Namespace], object]
) -> bool:
    """Tries the flags, less each unknown key in turn, and tells whether they resolved."""
    while True:
        try:
            attempt(flags)
        except Refused as refused:
            unknown = _remove_unknown_keys(flags.additional_config, refused.error)
            for key in unknown:
                found.append(f"The platform does not know {key} in --additional-config. Remove it.")
            if unknown:
                continue
            # After one refusal, a crash is most likely its consequence, and says nothing new.
            if isinstance(refused.error, _DELIBERATE) or not found:
                found.append(str(refused))
            return False
        return True


def _remove_unknown_keys(options: dict[str, Any], error: Exception) -> list[str]:
    """Removes the options that `error` calls unknown, and returns their dotted names."""
    removed = []
    for each in error.errors() if isinstance(error, ValidationError) else ():
        if each["type"] in _UNKNOWN_KEY:
            removed += _remove(options, [str(part) for part in each["loc"]])
    return removed


def _remove(options: dict[str, Any], path: list[str]) -> list[str]:
    """Removes a nested key. A platform may check a group alone, so `path` can start within one."""
    with suppress(KeyError, TypeError):
        group = options
        for name in path[:-1]:
            group = group[name]
        del group[path[-1]]
        return [".".join(path)]
    for name, group in options.items():
        if isinstance(group, dict) and (inner := _remove(group, path)):
            return [f"{name}.{inner[0]}"]
    return []
