"""Reaches into how vLLM resolves its configuration."""

import functools
from argparse import ArgumentParser
from collections.abc import Callable
from typing import Any


def wrap_engine_args(create: Callable[..., Any], resolve: Callable[[Any, Any], Any]) -> None:
    """No hook sees the speculative settings, or the resolved configuration, on every platform.

    `create(engine_args, original, target_model_config, target_parallel_config)` takes over the
    first, and `resolve(engine_args, original)` the second.
    """
    from vllm.engine.arg_utils import EngineArgs

    speculative, engine = EngineArgs.create_speculative_config, EngineArgs.create_engine_config

    @functools.wraps(speculative)
    def create_speculative_config(
        self: Any, target_model_config: Any, target_parallel_config: Any
    ) -> Any:
        return create(self, speculative, target_model_config, target_parallel_config)

    @functools.wraps(engine)
    def create_engine_config(self: Any, *args: Any, **kwargs: Any) -> Any:
        return resolve(self, functools.partial(engine, self, *args, **kwargs))

    EngineArgs.create_speculative_config = create_speculative_config
    EngineArgs.create_engine_config = create_engine_config


def wrap_decode_query_lens(widen: Callable[[Any, int, dict[int, int]], dict[int, int]]) -> None:
    """vLLM gives each size of batch graphs for one draft length only."""
    from vllm.config import VllmConfig

    original = VllmConfig.get_decode_cudagraph_query_lens

    @functools.wraps(original)
    def wrapper(self: Any, decode_query_len: int) -> dict[int, int]:
        return widen(self, decode_query_len, original(self, decode_query_len))

    VllmConfig.get_decode_cudagraph_query_lens = wrapper


def replace_builtin_method(name: str, config_class: str) -> None:
    """`register_speculative_method` refuses the built-in names that users already type."""
    from vllm.v1.worker.gpu.spec_decode import speculator_config

    speculator_config._CONFIG_BY_METHOD[name] = config_class


def edit_hf_overrides(
    complete: Callable[[Any, dict[str, Any]], dict[str, Any]],
    for_the_drafter: Callable[[dict[str, Any]], dict[str, Any]],
) -> None:
    """No hook sees a checkpoint's config before `--hf-overrides` has replaced a dict of it.

    `complete(hf_config, overrides)` gives those to apply, to the target or to the drafter.
    `for_the_drafter` edits the part of the target's that vLLM hands on.
    """
    from vllm.config import ModelConfig, SpeculativeConfig

    apply, select = ModelConfig._apply_dict_overrides, SpeculativeConfig._select_draft_hf_overrides

    def _apply_dict_overrides(config: Any, overrides: dict[str, Any]) -> None:
        apply(config, complete(config, overrides))

    def _select_draft_hf_overrides(overrides: Any) -> dict[str, Any]:
        return for_the_drafter(select(overrides))

    ModelConfig._apply_dict_overrides = staticmethod(_apply_dict_overrides)
    SpeculativeConfig._select_draft_hf_overrides = staticmethod(_select_draft_hf_overrides)


def read_flag_with(parser: ArgumentParser, dest: str, read: Callable[[str], Any]) -> None:
    """Replaces how a flag's text is parsed. A platform is given the parser only once vLLM has added
    its flags, and argparse has no public way to change one."""
    for action in parser._actions:
        if action.dest == dest:
            action.type = read
