"""Keeps start-up from warning about what we set ourselves."""

import logging
from collections.abc import Callable
from typing import Any

from vllm_ascend_spec.speculation.catalog import ALIAS, METHODS


def _silence(logger: str, start: str, is_ours: Callable[[Any], bool] = lambda value: True) -> None:
    """`is_ours` judges the message's first argument."""

    def is_news(record: logging.LogRecord) -> bool:
        first = record.args[0] if isinstance(record.args, tuple) and record.args else None
        return not (str(record.msg).startswith(start) and is_ours(first))

    logging.getLogger(logger).addFilter(is_news)


def silence_warnings_about_us(on_our_device: bool) -> None:
    _silence(
        "vllm.config.scheduler",
        "Using custom scheduler class",
        lambda name: str(name).startswith("vllm_ascend_spec."),
    )
    _silence(
        "vllm.config.speculative",
        "Using custom speculative method",
        lambda name: name.removeprefix(ALIAS) in METHODS,
    )
    _silence(
        "vllm.plugins",
        "Found endpoint plugin",
        lambda names: all(name.startswith("ascend_spec") for name in names),
    )
    if on_our_device:
        _silence("vllm.config.vllm", "Inductor compilation was disabled")
        _silence("vllm.config.vllm", "max_num_scheduled_tokens is set to")
        _silence(
            "vllm.model_executor.models.interfaces",
            "The model (%s) sets `supports_pp=True`",  # as vLLM's own block heads do
            lambda model: model.__module__.startswith("vllm_ascend_spec."),
        )
        recurrent_layer = "vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn"
        for start in ("Using %s GDN prefill kernel", "GDN spec decode kernel"):  # ours run
            _silence(recurrent_layer, start)
