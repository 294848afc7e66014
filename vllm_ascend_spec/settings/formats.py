"""Finds how a checkpoint is quantized, and refuses early what would load wrongly."""

from pathlib import Path
from typing import Any

from vllm.config import LoadConfig, VllmConfig
from vllm.transformers_utils.config import get_safetensors_params_metadata

from vllm_ascend_spec.quantization import modelslim
from vllm_ascend_spec.quantization.layout import Layout, UnservedError, require_projection
from vllm_ascend_spec.settings import refusals

_NARROW = ("I8", "U8", "F8", "F6", "F4")  # how safetensors' names for such types start


def settle(model: Any) -> Layout | None:
    """Of a target's or a drafter's `ModelConfig`."""
    if not model.quantization and modelslim.read_description(model.model, model.revision):
        model.quantization = modelslim.ModelSlim.name
    refusals.check_quantization(model)
    try:
        layout = VllmConfig.get_quantization_config(model, LoadConfig())
        _check_tensors(model, layout)
    except UnservedError as error:
        raise refusals.unserved_format(str(error), model) from None
    return layout


def settle_drafter(spec: Any) -> None:
    if spec.draft_model_config not in (None, spec.target_model_config):
        settle(spec.draft_model_config)


def _check_tensors(model: Any, layout: Layout | None) -> None:
    """vLLM casts whatever it finds, and in a quantized model overlooks what it does not find."""
    is_local = Path(model.model).is_dir()
    if not (layout or is_local):
        return  # not worth a request for each file: vLLM stops at the scales that it cannot place
    try:
        tensors = get_safetensors_params_metadata(model.model, revision=model.revision)
    except Exception:  # of several kinds
        return  # whatever loads that file says what is wrong with it
    for name, header in tensors.items():
        layer, _, kind = name.rpartition(".")
        if kind != "weight" or not header["dtype"].startswith(_NARROW):
            continue
        if header["dtype"] != "I8":
            raise UnservedError(f"{header['dtype']} weights, such as {name}")
        if layout is None or not layout.says_int8(layer):
            raise ValueError(
                f"{name} of {model.model} is int8, but neither a {modelslim.DESCRIPTION} nor "
                "config.json says so. Put the file that came with the weights beside them."
            )
        require_projection(layer)
    if isinstance(layout, modelslim.ModelSlim) and is_local and tensors:
        # vLLM does not read ModelSlim's index of the files. A tied head may be left out.
        described = {f"{layer}.weight" for layer in layout.labels} - {"lm_head.weight"}
        if missing := sorted(described - tensors.keys()):
            raise ValueError(
                f"{model.model} lacks {len(missing):,} of the weights in its "
                f"{modelslim.DESCRIPTION}, such as {missing[0]}. Download all its files again."
            )
