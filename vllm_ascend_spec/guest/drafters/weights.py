"""Judges how a platform has loaded its drafter.

A drafter with a parameter that nothing loaded changes no reply. But its draft tokens are rejected,
so it only slows the server down, and vLLM says nothing unless the drafter is an unquantized one
that reports what it has loaded.

Start-up is refused only where the drafter is certainly useless. Anything else gets a warning.
"""

import re
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from vllm.config import LoadConfig, VllmConfig
from vllm.model_executor.model_loader import DefaultModelLoader, get_model_loader_cls

from vllm_ascend_spec.guest.drafters.watch import LoadWatch
from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.speculation.catalog import Method, method_of
from vllm_ascend_spec.speculation.checkpoint.heads import TRAINING_ONLY
from vllm_ascend_spec.speculation.checkpoint.names import NEVER_NEEDED, some_of

# Every draft token passes through these matrices, in each family that has them. Experts are not
# among them, because a platform may keep those on another rank or on the host. Nor are a draft
# model's encoders, which text does not need.
_ESSENTIAL = re.compile(
    r"(?!.*(expert|visual|vision|audio))"
    r".*\b(fc|eh_proj|e_proj|h_proj|input_proj|markov_w[12]|gate_up_proj|down_proj"
    r"|qkv_proj|fused_qkv_a_proj|q_b_proj|kv_b_proj|o_proj)\.weight"
    r"|.*\b(attention|mlp)_conv\.(base_kernel|kernel_projection\.weight)"  # These are DFlash2's.
    r"|.*\bcandidate_selector\.(\w+_codebook|hidden_projection\.weight)"
)
# The drafters of these modules do not report what they load, but copy each tensor as it comes.
_PLAIN_LOADERS = {
    "vllm.model_executor.models.deepseek_eagle3",
    "vllm.model_executor.models.hy_v3_mtp",
    "vllm.model_executor.models.llama_eagle",
    "vllm.model_executor.models.llama_eagle3",
    "vllm.model_executor.models.qwen3_dflash",
    "vllm.model_executor.models.qwen3_dspark",
    "vllm.model_executor.models.qwen3_eagle3",
    "vllm_ascend.models.llama_eagle3",
}
# A model builds these parameters whether or not its checkpoint has a use for them.
_OPTIONAL = re.compile(
    r"\b([qkv]|prob)_(cache_)?(scale|offset|zero_point)$"  # A quantized KV cache has defaults.
    r"|weight_offset$|\binput_scale_ub$"  # These are symmetric schemes' offsets, and a constant.
    r"|\bmask_embedding$|\bconfidence_head\."  # Only some block heads have these.
    r"|\blayers\.[1-9]\d*\.hidden_norm\."  # Only EAGLE-3's first layer uses this norm.
)
# vllm-ascend gives each RMS norm a zero bias if any norm has a bias. An indexer's is a layer norm.
_ADDED_BIAS = re.compile(r"(?<!indexer\.k_)norm\w*\.bias$")
_TOKEN_MAP = "draft_id_to_target_id"
_LM_HEAD = "lm_head.weight"
# An MTP layer's copies of the embedding and the LM head, for which a loader may use the target's.
_COPIED_TABLES = ("embed_tokens.weight", "shared_head.weight", "shared_head.head.weight")
_LAYER = re.compile(r".*?\.\d+\.|mtp\.")
_ONE_EXPERT = re.compile(r"\bexperts\.\d+\.")
_TRACKING = "enable_weights_track"  # vLLM's own switch for its check of the same fault


@dataclass
class Loading:
    """What happened while one drafter's weights were loaded."""

    watch: LoadWatch
    load_config: LoadConfig
    # The parameters that the model says it has loaded, or None if it does not say.
    reported: set[str] | None = None


@dataclass
class Findings:
    unloaded: set[str] = field(default_factory=set)  # parameters
    partly_loaded: set[str] = field(default_factory=set)  # parameters
    dropped: set[str] = field(default_factory=set)  # tensors


def check(config: VllmConfig, loading: Loading | None, model: nn.Module, target: nn.Module) -> None:
    """Refuses a drafter that is certainly useless, and warns about one that may be impaired.

    It runs once the drafter has borrowed what it will from the target. `loading` is None if the
    loader passed no tensors through the model, as those for dummy or sharded weights do not.
    """
    checkpoint = config.speculative_config.draft_model_config.model
    if loading is None:
        logger.info("The drafter's weights are not checked under this load format.")
        return
    found = _unloaded_parameters(loading, model, target)
    found.dropped = _dropped_tensors(config, loading.watch)
    if lacking := _certainly_lacking(config, loading, model, found):
        raise ValueError(_refusal(config, lacking))
    problems = {
        "nothing was loaded into": found.unloaded,
        "only a part was loaded of": found.partly_loaded,
        "nothing read the tensors": found.dropped,
    }
    if not any(problems.values()):
        count = len(loading.watch.read)
        logger.info("The drafter's weights are complete: %d tensors were loaded.", count)
        return
    logger.warning(
        "The drafter %s may draft badly: %s. Replies are not affected. If few draft tokens are "
        "accepted, check that its config.json and its weights are of one model.",
        checkpoint,
        "; ".join(f"{problem} {some_of(names)}" for problem, names in problems.items() if names),
    )


def _unloaded_parameters(loading: Loading, model: nn.Module, target: nn.Module) -> Findings:
    watch, found = loading.watch, Findings()
    borrowed = {id(parameter) for parameter in target.parameters()}
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name, share in watch.shares.items():
        if share >= 1 or _OPTIONAL.search(name) or _ADDED_BIAS.search(name):
            continue
        if not watch.is_still_in(model, name) or id(parameters.get(name)) in borrowed:
            continue
        if share:
            found.partly_loaded.add(name)
        elif name not in (loading.reported or ()):
            found.unloaded.add(name)
    if not _has_smaller_vocabulary(model):
        found.unloaded.discard(_TOKEN_MAP)  # Its zeros map each token to itself.
    elif watch.shares.get(_LM_HEAD) == 0:
        found.unloaded.add(_LM_HEAD)  # The head borrows the target's, whose rows are other tokens'.
    return found


def _has_smaller_vocabulary(model: nn.Module) -> bool:
    config = getattr(model, "config", None)
    size = getattr(config, "draft_vocab_size", None) or 0
    return 0 < size < getattr(config, "vocab_size", 0)


def _dropped_tensors(config: VllmConfig, watch: LoadWatch) -> set[str]:
    """Returns the names of the tensors that are the drafter's own, and that nothing read."""
    spec = config.speculative_config
    dropped = {
        name
        for name in watch.unread
        if not name.endswith((*NEVER_NEEDED, *TRAINING_ONLY)) and not _OPTIONAL.search(name)
    }
    if config.parallel_config.enable_expert_parallel:  # A rank reads only its own experts.
        dropped = {name for name in dropped if not _ONE_EXPERT.search(name)}
    is_in_target = spec.draft_model_config.model == config.model_config.model
    if is_in_target or method_of(spec) in (Method.MTP, Method.DRAFT_MODEL):
        # The files hold another model too. The drafter's layers are those that it has read from.
        layers = set(map(_layer_of, watch.read)) - {None}
        own = (name for name in dropped if _layer_of(name) in layers)
        dropped = {name for name in own if not name.endswith(_COPIED_TABLES)}
    return dropped


def _layer_of(tensor: str) -> str | None:
    """Returns the start of a tensor's name up to its layer's number. Qwen's MTP layer has none."""
    layer = _LAYER.match(tensor)
    return layer[0] if layer else None


def _certainly_lacking(
    config: VllmConfig, loading: Loading, model: Any, found: Findings
) -> set[str]:
    """Returns the unloaded parameters without which the drafter cannot work."""
    spec, load_config = config.speculative_config, loading.load_config
    if (
        # Another loader, or a trainer, may supply weights by a way that we do not see.
        get_model_loader_cls(load_config) is not DefaultModelLoader
        or config.weight_transfer_config is not None
        or spec.prefill_context_kv_only  # Such a drafter never runs its layers.
        or load_config.model_loader_extra_config.get(_TRACKING) == 0  # vLLM takes false or 0.
    ):
        return set()
    # A model may keep a tensor, and load it later. So it must confirm what it has not loaded.
    if loading.reported is None and type(model).load_weights.__module__ not in _PLAIN_LOADERS:
        return set()
    lacking = {name for name in found.unloaded if _ESSENTIAL.fullmatch(name)}
    if method_of(spec) == Method.MTP:  # Of several MTP layers, the later ones may never run.
        loaded = {_in_any_layer(name) for name in loading.watch.shares.keys() - found.unloaded}
        lacking = {name for name in lacking if _in_any_layer(name) not in loaded}
    return lacking


def _in_any_layer(name: str) -> str:
    return re.sub(r"\.\d+\.", ".", name)


def _refusal(config: VllmConfig, lacking: set[str]) -> str:
    spec = config.speculative_config
    if method_of(spec) == Method.MTP:
        remedy = (
            "Fine-tuning and quantizing often drop the MTP layer, or leave its file out of the "
            'index. Use a checkpoint that has it, or another method, such as "suffix".'
        )
    else:
        remedy = "Its config.json and its weights must be of one model. Download them again."
    return (
        f"The drafter {spec.draft_model_config.model} has no weights for {some_of(lacking)}, so it "
        f"would draft from uninitialised memory. {remedy} To start anyway, put "
        f'"{_TRACKING}": false in --model-loader-extra-config.'
    )
