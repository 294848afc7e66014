"""Accounts for a checkpoint in the worker that loads it, and keeps its spare tensors from vLLM."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn
from vllm.config import LoadConfig, ModelConfig, VllmConfig

from vllm_ascend_spec import upstream
from vllm_ascend_spec.ascend.checkpoint.accounting import Checkpoint
from vllm_ascend_spec.ascend.layers import MAY_BE_ABSENT
from vllm_ascend_spec.ascend.quantization.formats import modelslim
from vllm_ascend_spec.speculation.catalog import METHODS, method_of
from vllm_ascend_spec.speculation.checkpoint.files import Header, Weights

Stream = Iterable[tuple[str, Tensor]]
Load = Callable[[Stream], set[str] | None]


def load_accounted(
    config: VllmConfig,
    model_config: ModelConfig,
    load_config: LoadConfig,
    model: nn.Module,
    load: Load,
    stream: Stream,
) -> set[str] | None:
    """Checks the checkpoint, then passes every tensor that is not spare to `load`.

    `load` is the model's own `load_weights`. `config` is the worker's, so its model is the target
    even when `model_config` is the drafter's.
    """
    spec = config.speculative_config if model_config.runner_type == "draft" else None
    if spec is not None and method_of(spec) not in METHODS:
        return load(stream)  # Only the package that added a method knows what its drafter reads.
    modelslim.add_biases(model)
    loaded = load(accounted(Checkpoint(model_config, spec), load_config, stream))
    # A drafter is exempt: a head borrows parameters, and does not report which ones it loaded.
    if spec is None and loaded is not None:
        _check_parameters(model_config, model, loaded)
    return loaded


def accounted(checkpoint: Checkpoint, load_config: LoadConfig, stream: Stream) -> Stream:
    """Checks the checkpoint at once, if its headers can be read. Returns what is not spare."""
    if weights := checkpoint.read(load_config):
        spare = checkpoint.account_for(weights)
        stream = _with_unlisted(stream, weights)
    else:
        spare = set()
        stream = _accounted_at_its_end(stream, checkpoint)
    return (
        (new_name, tensor)
        for name, tensor in stream
        if name not in spare and (new_name := checkpoint.name_to_load(name))
    )


def unaccounted_load(model: Any) -> Load:
    """Returns the `load_weights` of the model's class, for tensors that are not a whole file's."""
    return partial(type(model).load_weights, model)


def _with_unlisted(stream: Stream, weights: Weights) -> Iterator[tuple[str, Tensor]]:
    """Appends the tensors of files that the index leaves out, which vLLM does not open."""
    yield from stream
    yield from ((name, weights.value(name)) for name in sorted(weights.unlisted))


def _accounted_at_its_end(stream: Stream, checkpoint: Checkpoint) -> Iterator[tuple[str, Tensor]]:
    """Accounts for weights as they pass, where headers cannot be read ahead (object storage)."""
    weights = Weights()
    for name, tensor in stream:
        weights.headers[name] = Header.of(tensor, checkpoint.model.model)
        if name.endswith(".bias"):
            weights.values[name] = tensor.clone()
        yield name, tensor
    checkpoint.account_for(weights)


def _check_parameters(model_config: ModelConfig, model: nn.Module, loaded: set[str]) -> None:
    """Refuses a model with a parameter that nothing was loaded into.

    The accounting showed that the files have every tensor that the family's record expects. This
    shows that vLLM's class found them under those names, and has no other parameter.
    """
    needed = (name for name, each in model.named_parameters() if not hasattr(each, MAY_BE_ABSENT))
    if missing := sorted(set(needed) - loaded):
        raise ValueError(
            f"Nothing in {model_config.model} was loaded into {missing[0]} ({len(missing):,} such "
            "parameters in all). Use a checkpoint in a layout that docs/checkpoints.md lists."
        )


def install(config: VllmConfig) -> None:
    """Routes all weight loading in this worker through `load_accounted`. A guest never does."""
    upstream.around_weight_loading(lambda *args: load_accounted(config, *args))
