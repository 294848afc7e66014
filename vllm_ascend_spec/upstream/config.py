"""Patches how vLLM resolves its configuration."""

import functools
from argparse import ArgumentParser
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PretrainedConfig
    from vllm.config import ModelConfig, ParallelConfig, SpeculativeConfig, VllmConfig
    from vllm.engine.arg_utils import EngineArgs


def wrap_engine_args(
    create: Callable[..., "SpeculativeConfig | None"],
    resolve: Callable[["EngineArgs", Callable[[], "VllmConfig"]], "VllmConfig"],
) -> None:
    """Wraps the two methods of `EngineArgs` that build the speculative and the engine config.

    `create(engine_args, original, target_model_config, target_parallel_config)` takes over the
    first, and `resolve(engine_args, original)` the second.

    No hook sees the speculative settings, or the resolved configuration, on every platform.
    """
    from vllm.engine.arg_utils import EngineArgs

    original_speculative = EngineArgs.create_speculative_config
    original_engine = EngineArgs.create_engine_config

    @functools.wraps(original_speculative)
    def create_speculative_config(
        self: EngineArgs,
        target_model_config: "ModelConfig",
        target_parallel_config: "ParallelConfig",
    ) -> "SpeculativeConfig | None":
        return create(self, original_speculative, target_model_config, target_parallel_config)

    @functools.wraps(original_engine)
    def create_engine_config(self: EngineArgs, *args: Any, **kwargs: Any) -> "VllmConfig":
        return resolve(self, functools.partial(original_engine, self, *args, **kwargs))

    EngineArgs.create_speculative_config = create_speculative_config
    EngineArgs.create_engine_config = create_engine_config


def wrap_decode_query_lens(
    widen: Callable[["VllmConfig", int, dict[int, int]], dict[int, int]],
) -> None:
    """Lets `widen` add to the query lengths for which vLLM captures decode graphs.

    `widen(vllm_config, decode_query_len, lens)` gets vLLM's map from each query length to its
    largest batch, and returns the map to use.

    vLLM's own schedule gives each batch size graphs for one draft length only.
    """
    from vllm.config import VllmConfig

    original = VllmConfig.get_decode_cudagraph_query_lens

    @functools.wraps(original)
    def wrapper(self: VllmConfig, decode_query_len: int) -> dict[int, int]:
        return widen(self, decode_query_len, original(self, decode_query_len))

    VllmConfig.get_decode_cudagraph_query_lens = wrapper


def replace_builtin_method(name: str, config_class: str) -> None:
    """Points one of vLLM's built-in methods at our `SpeculatorConfig` class.

    `register_speculative_method` refuses the built-in names, which users already type.
    """
    from vllm.v1.worker.gpu.spec_decode import speculator_config

    speculator_config._CONFIG_BY_METHOD[name] = config_class


def edit_hf_overrides(
    complete: Callable[["PretrainedConfig", dict[str, Any]], dict[str, Any]],
    for_the_drafter: Callable[[dict[str, Any]], dict[str, Any]],
) -> None:
    """Edits `--hf-overrides` just before vLLM applies them.

    `complete(hf_config, overrides)` returns those to apply, to the target or to the drafter.
    `for_the_drafter` edits the part of the target's that vLLM passes on to the drafter.

    No hook sees a checkpoint's config before the overrides have replaced a dict of it.
    """
    from vllm.config import ModelConfig, SpeculativeConfig

    apply = ModelConfig._apply_dict_overrides
    select = SpeculativeConfig._select_draft_hf_overrides

    def _apply_dict_overrides(config: "PretrainedConfig", overrides: dict[str, Any]) -> None:
        apply(config, complete(config, overrides))

    def _select_draft_hf_overrides(overrides: dict[str, Any]) -> dict[str, Any]:
        return for_the_drafter(select(overrides))

    ModelConfig._apply_dict_overrides = staticmethod(_apply_dict_overrides)
    SpeculativeConfig._select_draft_hf_overrides = staticmethod(_select_draft_hf_overrides)


def read_flag_with(parser: ArgumentParser, dest: str, read: Callable[[str], Any]) -> None:
    """Replaces the function that parses a flag's text.

    A platform gets the parser only after vLLM has added its flags, and argparse has no public way
    to change one.
    """
    for action in parser._actions:
        if action.dest == dest:
            action.type = read
