"""Checks a drafter against its target, from their config and tokenizer files alone."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from vllm_ascend_spec.catalog.methods import METHODS, WEIGHT_FREE, Method
from vllm_ascend_spec.logs import logger

_MOST_PADDING = 1024  # rows; Qwen2.5's sizes differ by 128
_LARGEST_CONFIG = 2**20
_PLAIN_LLAMA = ["LlamaForCausalLM"]  # as EAGLE-3's authors label their heads
_REMEDY = 'Use a drafter made for the target, or method "ngram".'


def _file(model: str, name: str, revision: str | None) -> Path | None:
    if os.path.isdir(model):
        return path if (path := Path(model, name)).is_file() else None
    try:
        return Path(hf_hub_download(model, name, revision=revision))
    except (OSError, ValueError):
        return None


def read_config(settings: dict[str, Any]) -> dict[str, Any]:
    model = settings["model"]
    if (path := _file(model, "config.json", settings.get("revision"))) is None:
        if os.path.exists(model):
            problem = "has no config.json" if os.path.isdir(model) else "is a file"
        else:
            problem = "is neither a folder here nor a model that the Hugging Face Hub gives us"
        raise ValueError(f"The drafter {model!r} {problem}. Name the folder that holds it.")
    if path.stat().st_size > _LARGEST_CONFIG:
        raise ValueError(f"{path} is over 1 MiB, so it is no model config. Download it again.")
    try:
        config = json.loads(path.read_text("utf-8"))
        if not isinstance(config, dict):
            raise ValueError("it holds no object")
    except ValueError as error:
        raise ValueError(
            f"{path} is not a model config ({error}). Save it as JSON in UTF-8 with no BOM."
        ) from None
    return config


def _declared_method(config: dict[str, Any]) -> str | None:
    """The method that a checkpoint says it is for. The authors' EAGLE heads say nothing."""
    if config.get("model_type") == Method.MLP_SPECULATOR:
        return Method.MLP_SPECULATOR.value
    if declared := config.get("speculators_model_type"):
        return declared
    architecture = "".join(config.get("architectures") or ()).lower()
    for method in (Method.EAGLE3, Method.EAGLE):
        if method in architecture:
            return method.value
    return None


def choose_method(settings: dict[str, Any]) -> str:
    method, model = settings.get("method"), settings.get("model")
    if model in ("ngram", "[ngram]", "suffix") and method in (None, *WEIGHT_FREE):
        del settings["model"]  # an older way to name these methods
        return method or model.strip("[]")
    if method is not None:
        return method
    if model is None:
        if "subfolder" in settings:
            return Method.DRAFT_MODEL.value
        raise ValueError(
            "The speculative settings name no method and no model. "
            f"Set 'method' to one of: {', '.join(Method)}."
        )
    config = read_config(settings)
    if declared := _declared_method(config):
        return declared
    if "draft_vocab_size" in config or "eagle3" in model.lower():
        return Method.EAGLE3.value
    return Method.EAGLE.value if "eagle-" in model.lower() else Method.DRAFT_MODEL.value


def method_that_vllm_misses(settings: dict[str, Any]) -> str | None:
    """vLLM recognises the others, its own kinds of head included."""
    with suppress(ValueError):
        method = choose_method(settings)
        if method in (*WEIGHT_FREE, Method.MLP_SPECULATOR):
            return method
        if method == Method.EAGLE3 and read_config(settings).get("architectures") == _PLAIN_LLAMA:
            return method
    return None


def _layer_config(config: dict[str, Any]) -> dict[str, Any]:
    return config.get("transformer_layer_config") or config.get("text_config") or config


def is_unlike_target(settings: dict[str, Any], target: Any, parallel: Any) -> bool:
    """Whether vLLM's own speculator would refuse the drafter, or cut the server's context."""
    if "model" not in settings:
        return False
    layer, context = _layer_config(read_config(settings)), settings.get("max_model_len")
    if settings["method"] == Method.DRAFT_MODEL:
        if layer.get("vocab_size") != target.get_vocab_size():
            return True
        context = context or layer.get("max_position_embeddings")
    is_shorter = bool(context and context < target.max_model_len)
    return is_shorter or not _splits(layer, parallel.tensor_parallel_size)


def fit_to_target(settings: dict[str, Any], target: Any, parallel: Any) -> None:
    method = settings["method"]
    if method not in METHODS or "model" not in settings:
        return
    drafter, config = settings["model"], read_config(settings)
    declared = _declared_method(config)
    if declared != method and (declared or method == Method.MLP_SPECULATOR):
        raise ValueError(
            f"The method is {method!r}, but {drafter} is a checkpoint for "
            f"{declared or 'another method'}. Set the method to match, or leave it out."
        )
    layer = _layer_config(config)
    _check_vocabulary(settings, layer.get("vocab_size"), target)
    if method != Method.DRAFT_MODEL:
        built_for = config.get("target_hidden_size") or layer.get(
            "emb_dim", layer.get("hidden_size")
        )
        if built_for != target.get_hidden_size():
            raise ValueError(
                f"The head {drafter} was built for hidden size {built_for}, but the target "
                f"{target.model} has {target.get_hidden_size()}. {_REMEDY}"
            )
    _choose_tensor_parallel_size(settings, layer, parallel.tensor_parallel_size)


def _tokens(model: str, revision: str | None) -> dict[str, int] | None:
    """Without the added tokens, which a base model and its chat model name differently."""
    if (path := _file(model, "tokenizer.json", revision)) is None:
        return None
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise ValueError(f"{path} is not a tokenizer ({error}). Download it again.") from None
    added = tokenizer.get_added_tokens_decoder()
    return {token: i for token, i in tokenizer.get_vocab().items() if i not in added}


def _check_vocabulary(settings: dict[str, Any], size: int | None, target: Any) -> None:
    drafter, target_size = settings["model"], target.get_vocab_size()
    if not isinstance(size, int):
        raise ValueError(f"The config.json of {drafter} has vocab_size {size!r}. Give an integer.")
    differs = abs(size - target_size) > _MOST_PADDING
    theirs = _tokens(drafter, settings.get("revision"))
    if theirs or size < target_size:
        ours = _tokens(target.tokenizer, target.tokenizer_revision) or {}
        differs |= size < target_size and size <= max(ours.values(), default=0)
        if theirs and ours:
            moved = sum(theirs.get(token) != i for token, i in ours.items())
            differs |= moved > len(ours) // 1000  # a few may be special in one and not the other
    if differs:
        raise ValueError(
            f"The drafter's vocabulary ({size:,} tokens, {drafter}) is not the target's "
            f"({target_size:,}, {target.model}). {_REMEDY}"
        )


def _heads(config: dict[str, Any], default: int) -> tuple[int, int]:
    heads = config.get("num_attention_heads") or default
    return heads, config.get("num_key_value_heads") or heads


def _splits(config: dict[str, Any], ways: int) -> bool:
    heads, kv_heads = _heads(config, ways)
    return heads % ways == 0 and (kv_heads % ways == 0 or ways % kv_heads == 0)


def _choose_tensor_parallel_size(settings: dict[str, Any], config: Any, target_size: int) -> None:
    key, drafter = "draft_tensor_parallel_size", settings["model"]
    if settings.get(key, 1) not in (1, target_size):
        raise ValueError(
            f"{key} is {settings[key]}. A drafter runs whole (1) or split like the target "
            f"({target_size})."
        )
    if _splits(config, target_size):
        return
    heads, kv_heads = _heads(config, target_size)
    if settings.setdefault(key, 1) != 1:
        raise ValueError(
            f"The {heads} heads ({kv_heads} for KV) of {drafter} cannot be split {target_size} "
            f"ways. Set {key} to 1."
        )
    logger.info("The drafter's %d heads do not split %d ways: it runs whole.", heads, target_size)
