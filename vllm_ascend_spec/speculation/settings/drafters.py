"""Identifies a drafter's checkpoint, and checks it against the target before any weights load."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from vllm.transformers_utils.config import get_config
from vllm.transformers_utils.configs.speculators import SpeculatorsConfig
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict, get_subfolder_path
from vllm.transformers_utils.utils import is_cloud_storage

from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.speculation.backend import current_backend
from vllm_ascend_spec.speculation.catalog import HEADS, Method, method_of, record_of
from vllm_ascend_spec.speculation.checkpoint.files import Weights
from vllm_ascend_spec.speculation.methods.block import config as block_config
from vllm_ascend_spec.speculation.methods.mtp.layers import mtp_layer_of
from vllm_ascend_spec.speculation.settings import vocabularies

if TYPE_CHECKING:
    from transformers import PretrainedConfig
    from vllm.config import ModelConfig, ParallelConfig, SpeculativeConfig
    from vllm.engine.arg_utils import EngineArgs

EAGLE_METHODS = {Method.EAGLE, Method.EAGLE3}
# These heads make all their draft tokens in one forward pass.
BLOCK_METHODS = {method for method in Method if method.record.one_pass}


def find_subfolder(
    settings: dict[str, Any], target: "ModelConfig", download_dir: str | None
) -> None:
    """Replaces the `subfolder` setting by `model`, a path inside the target's checkpoint."""
    if "subfolder" in settings and "model" not in settings:  # vLLM refuses the two together.
        subfolder = settings.pop("subfolder")
        settings["model"] = get_subfolder_path(
            target.model, subfolder, target.revision, download_dir
        )


def read_config(settings: dict[str, Any], target: "ModelConfig | EngineArgs") -> "PretrainedConfig":
    """Returns the Hugging Face config of the drafter that the `model` setting names."""
    model = settings["model"]
    if is_cloud_storage(model):
        raise ValueError(
            f"The drafter {model} is in object storage. Copy it to this machine, as with "
            "`aws s3 sync`, and name that folder. On SageMaker, add it to the model's "
            "AdditionalModelDataSources and name /opt/ml/additional-model-data-sources/CHANNEL."
        )
    try:
        config = get_config(
            model,
            target.trust_remote_code,
            settings.get("revision"),
            settings.get("code_revision"),
            target.config_format,
        )
    except Exception as error:  # vLLM, transformers and the Hub each raise their own kinds.
        raise ValueError(
            f"vLLM finds no config that it can read for the drafter {model!r}. Name the folder "
            f"or the Hub's model that holds its config.json, as UTF-8 with no BOM.\n{error}"
        ) from None
    if not current_backend().runs_block_heads:
        return config
    return block_config.adapt(config, model, settings.get("revision"))


def method_of_head(config: "PretrainedConfig", weights: Weights | None = None) -> str | None:
    """Returns the method that a head was trained for, or None if the checkpoint is no such head.

    vLLM recognises these heads only by a word in their folder's name.
    """
    architecture = "".join(config.architectures or ())
    # The label decides for a block head, since some of its weights are named like EAGLE's.
    if HEADS.get(architecture) in BLOCK_METHODS:
        # If our back end cannot run the head, it is left for the platform to recognise.
        return HEADS[architecture].value if current_backend().runs_block_heads else None
    causal_lms = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    is_plain_label = architecture in causal_lms or mtp_layer_of(config)
    marked = (method for method in Method if hasattr(config, method.record.head_mark or ""))
    labelled = next(marked, None) if is_plain_label else HEADS.get(architecture)
    if weights is None:
        return labelled and labelled.value
    # Labels are often wrong, so the weights decide. But a missing weight must not make a head pass
    # for another kind, or its refusal would name the wrong cause.
    if labelled is Method.EAGLE3 and "norm.weight" in weights:
        return labelled.value
    for method in reversed(Method):
        if (mark := method.record.weight_mark) and weights.any_ends_with(mark):
            return method.value
    found = labelled or (Method.EAGLE if weights.has_module("layers.0.self_attn") else None)
    return found and found.value


def max_k_of(config: "PretrainedConfig") -> int | None:
    """Returns the longest draft of a head that is built for a fixed number of draft tokens.

    For any other checkpoint, it returns None.
    """
    record = record_of(method_of_head(config))
    return getattr(config, record.stages) if record and record.stages else None


def stated_length(settings: dict[str, Any], config: "PretrainedConfig") -> int | None:
    """Returns the draft length that the checkpoint's own config gives, if it gives one."""
    if isinstance(config, SpeculatorsConfig):
        raw = get_hf_file_to_dict("config.json", settings["model"], settings.get("revision"))
        with suppress(ValueError):
            return SpeculatorsConfig.build_vllm_speculative_config(raw)["num_speculative_tokens"]
    return max_k_of(config)


def prepare(
    settings: dict[str, Any],
    config: "PretrainedConfig",
    weights: Weights | None,
    parallel: "ParallelConfig",
) -> None:
    """Fills in and checks the method and the drafter's tensor-parallel size, in `settings`.

    vLLM would get these wrong, or refuse them, while it resolves the drafter.
    """
    found = method_of_head(config, weights)
    method = settings.setdefault("method", found or Method.DRAFT_MODEL.value)
    is_whole_model = (
        weights and method in EAGLE_METHODS and weights.any_ends_with("model.norm.weight")
    )
    needs_a_mark = method == Method.MLP_SPECULATOR or method in BLOCK_METHODS
    if {found, method} in (EAGLE_METHODS, BLOCK_METHODS):  # Other engines have one name for both.
        logger.warning("%s is a head for %s, so that is the method.", settings["model"], found)
        settings["method"] = found
    elif found != method and (found or needs_a_mark or is_whole_model):
        raise ValueError(
            f"The method is {method!r}, but {settings['model']} is a checkpoint for "
            f"{found or 'another method'}. Set the method to match, or leave it out."
        )
    text_config = config.get_text_config()
    if not isinstance(size := getattr(text_config, "vocab_size", None), int):
        raise ValueError(
            f"The config.json of {settings['model']} has vocab_size {size!r}. Give an integer."
        )
    if found in BLOCK_METHODS:
        block_config.check_config(settings["model"], config)
    _choose_tensor_parallel_size(settings, text_config, parallel.tensor_parallel_size)


def check_fit(spec: "SpeculativeConfig") -> None:
    """Checks a resolved drafter's vocabulary and hidden size against the target's."""
    record = record_of(method_of(spec))
    if record is None or not record.has_weights:
        return
    drafter, target = spec.draft_model_config, spec.target_model_config
    if not (record.in_target and drafter.model == target.model):
        vocabularies.check(drafter, target)
    built_for = getattr(drafter.hf_config, "target_hidden_size", None) or drafter.get_hidden_size()
    if record.heads and built_for != target.get_hidden_size():
        raise ValueError(
            f"The head {drafter.model} was built for hidden size {built_for}, but the target "
            f"{target.model} has {target.get_hidden_size()}. {vocabularies.REMEDY}"
        )


def _head_counts(config: "PretrainedConfig", default: int) -> tuple[int, int]:
    """Returns the numbers of query heads and of KV heads."""
    heads = getattr(config, "num_attention_heads", None) or default
    return heads, getattr(config, "num_key_value_heads", None) or heads


def splits(config: "PretrainedConfig", ways: int) -> bool:
    """Tells whether the attention heads can be split over `ways` tensor-parallel ranks."""
    heads, kv_heads = _head_counts(config, ways)
    return heads % ways == 0 and (kv_heads % ways == 0 or ways % kv_heads == 0)


def _choose_tensor_parallel_size(
    settings: dict[str, Any], config: "PretrainedConfig", target_size: int
) -> None:
    """Has the drafter run unsplit if its heads cannot be split like the target's."""
    key = "draft_tensor_parallel_size"
    drafter = settings["model"]
    if settings.get(key, 1) not in (1, target_size):
        raise ValueError(
            f"{key} is {settings[key]}. A drafter runs whole (1) or split like the target "
            f"({target_size})."
        )
    if splits(config, target_size):
        return
    heads, kv_heads = _head_counts(config, target_size)
    if settings.setdefault(key, 1) != 1:
        raise ValueError(
            f"The {heads} heads ({kv_heads} for KV) of {drafter} cannot be split {target_size} "
            f"ways. Set {key} to 1."
        )
    logger.info("The drafter's %d heads do not split %d ways: it runs whole.", heads, target_size)
