"""Checks a drafter against its target, from their config and tokenizer files alone."""

from typing import Any

from tokenizers import Tokenizer
from vllm.transformers_utils.config import get_config
from vllm.transformers_utils.repo_utils import get_hf_file_bytes

from vllm_ascend_spec.catalog.families import FAMILIES
from vllm_ascend_spec.catalog.methods import HEADS, Method, method_of, record_of
from vllm_ascend_spec.logs import logger

_MOST_PADDING = 1024  # rows; Qwen2.5's sizes differ by 128
_REMEDY = 'Use a drafter made for the target, or method "ngram".'


def read_config(settings: dict[str, Any], target: Any) -> Any:
    model, revisions = settings["model"], map(settings.get, ("revision", "code_revision"))
    try:
        return get_config(model, target.trust_remote_code, *revisions, target.config_format)
    except Exception as error:  # vLLM, transformers and the Hub each raise their own kinds
        raise ValueError(
            f"vLLM finds no config that it can read for the drafter {model!r}. Name the folder "
            f"or the Hub's model that holds its config.json, as UTF-8 with no BOM.\n{error}"
        ) from None


def method_of_head(config: Any) -> str | None:
    """vLLM recognises these heads only by a word in their folder's name."""
    architecture = "".join(config.architectures or ())
    marked = (method for method in Method if hasattr(config, method.record.head_mark or ""))
    method = next(marked, None) if architecture in FAMILIES else HEADS.get(architecture)
    return method and method.value


def most_drafts(settings: dict[str, Any], target: Any) -> int | None:
    """Of a checkpoint with one stage a draft."""
    config = read_config(settings, target) if "model" in settings else None
    record = config and record_of(method_of_head(config))
    return getattr(config, record.stages) if record and record.stages else None


def prepare(settings: dict[str, Any], target: Any, parallel: Any) -> None:
    """Settles what vLLM would get wrong, or refuse, while it resolves the drafter."""
    config = read_config(settings, target)
    if head := method_of_head(config):
        settings.setdefault("method", head)
    method, declared = settings.get("method"), HEADS.get("".join(config.architectures or ()))
    if declared != method and (declared or method == Method.MLP_SPECULATOR):
        raise ValueError(
            f"The method is {method!r}, but {settings['model']} is a checkpoint for "
            f"{declared or 'another method'}. Set the method to match, or leave it out."
        )
    text = config.get_text_config()
    if not isinstance(size := getattr(text, "vocab_size", None), int):
        raise ValueError(
            f"The config.json of {settings['model']} has vocab_size {size!r}. Give an integer."
        )
    _choose_tensor_parallel_size(settings, text, parallel.tensor_parallel_size)


def check_fit(spec: Any) -> None:
    """Of a configuration that vLLM has resolved."""
    record = record_of(method_of(spec))
    if record is None or not record.has_weights:
        return
    drafter, target = spec.draft_model_config, spec.target_model_config
    _check_vocabulary(drafter, target)
    built_for = getattr(drafter.hf_config, "target_hidden_size", None) or drafter.get_hidden_size()
    if record.heads and built_for != target.get_hidden_size():
        raise ValueError(
            f"The head {drafter.model} was built for hidden size {built_for}, but the target "
            f"{target.model} has {target.get_hidden_size()}. {_REMEDY}"
        )


def _tokens(model: str, revision: str | None) -> dict[str, int]:
    """Without the added tokens, which a base model and its chat model name differently."""
    if (data := get_hf_file_bytes("tokenizer.json", model, revision)) is None:
        return {}
    try:
        tokenizer = Tokenizer.from_buffer(data)
    except ValueError as error:
        raise ValueError(
            f"The tokenizer.json of {model} is broken ({error}). Download it again."
        ) from None
    added = tokenizer.get_added_tokens_decoder()
    return {token: i for token, i in tokenizer.get_vocab().items() if i not in added}


def _check_vocabulary(drafter: Any, target: Any) -> None:
    size, target_size = drafter.get_vocab_size(), target.get_vocab_size()
    differs = abs(size - target_size) > _MOST_PADDING
    theirs = _tokens(drafter.model, drafter.revision)
    if theirs or size < target_size:
        ours = _tokens(target.tokenizer, target.tokenizer_revision)
        differs |= size < target_size and size <= max(ours.values(), default=0)
        if theirs and ours:
            moved = sum(theirs.get(token) != i for token, i in ours.items())
            differs |= moved > len(ours) // 1000  # a few may be special in one and not the other
    if differs:
        raise ValueError(
            f"The drafter's vocabulary ({size:,} tokens, {drafter.model}) is not the target's "
            f"({target_size:,}, {target.model}). {_REMEDY}"
        )


def _heads(config: Any, default: int) -> tuple[int, int]:
    heads = getattr(config, "num_attention_heads", None) or default
    return heads, getattr(config, "num_key_value_heads", None) or heads


def splits(config: Any, ways: int) -> bool:
    heads, kv_heads = _heads(config, ways)
    return heads % ways == 0 and (kv_heads % ways == 0 or ways % kv_heads == 0)


def _choose_tensor_parallel_size(settings: dict[str, Any], config: Any, target_size: int) -> None:
    key, drafter = "draft_tensor_parallel_size", settings["model"]
    if settings.get(key, 1) not in (1, target_size):
        raise ValueError(
            f"{key} is {settings[key]}. A drafter runs whole (1) or split like the target "
            f"({target_size})."
        )
    if splits(config, target_size):
        return
    heads, kv_heads = _heads(config, target_size)
    if settings.setdefault(key, 1) != 1:
        raise ValueError(
            f"The {heads} heads ({kv_heads} for KV) of {drafter} cannot be split {target_size} "
            f"ways. Set {key} to 1."
        )
    logger.info("The drafter's %d heads do not split %d ways: it runs whole.", heads, target_size)
