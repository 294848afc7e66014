"""Wraps the loading of a platform's drafter."""

from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

from vllm_ascend_spec import upstream
from vllm_ascend_spec.guest.drafters import biases, vocabulary, weights
from vllm_ascend_spec.guest.drafters.watch import LoadWatch, Stream
from vllm_ascend_spec.speculation.catalog import Method
from vllm_ascend_spec.speculation.config import spec_config
from vllm_ascend_spec.speculation.methods.drafter import Drafter
from vllm_ascend_spec.speculation.settings.drafters import EAGLE_METHODS


def wrap_drafter_loading(config: VllmConfig, speculator: object) -> None:
    """Has a speculator with weights check them, and apply `draft_vocabulary`, as it loads."""
    if isinstance(speculator, DraftModelSpeculator):
        upstream.decorate(speculator, "load_model", partial(_load_model, config, speculator))


def _load_model(
    config: VllmConfig,
    speculator: DraftModelSpeculator,
    load_model: Callable[[nn.Module], None],
    target_model: nn.Module,
) -> None:
    ours = spec_config(config)
    loader = _WatchedLoader(is_eagle=ours.method in EAGLE_METHODS)
    with upstream.around_drafter_loading(loader.load_weights):
        load_model(target_model)
    loading = loader.finish(speculator.model)
    if ours.method != Method.MLP_SPECULATOR:  # That class is ours, and checks its own weights.
        weights.check(config, loading, speculator.model, target_model)
    # Our own proposers have applied the list, and a prefill node's drafter computes no logits.
    is_done = isinstance(speculator, Drafter) or config.speculative_config.prefill_context_kv_only
    if ours.draft_vocabulary and not is_done:
        vocabulary.restrict(speculator, ours.draft_vocabulary)


class _WatchedLoader:
    """Stands between vLLM's loader and the `load_weights` of each model that a speculator builds.

    A platform's loader may build a second model when its first attempt fails.
    """

    def __init__(self, is_eagle: bool) -> None:
        self._is_eagle = is_eagle
        self._loadings: WeakKeyDictionary[nn.Module, weights.Loading] = WeakKeyDictionary()
        self._is_finished = False

    def load_weights(
        self,
        model_config: ModelConfig,
        load_config: LoadConfig,
        model: nn.Module,
        load: Callable[..., Any],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if self._is_finished or len(args) != 1:  # Weights that come later may be only a part.
            return load(*args, **kwargs)
        if model not in self._loadings:
            self._loadings[model] = weights.Loading(LoadWatch(model), load_config)
        loading = self._loadings[model]
        stream: Stream = loading.watch.passing(args[0])
        if self._is_eagle:
            stream = biases.loading_fc_bias(model, model_config.hf_config, stream)
        with loading.watch:
            reported = load(stream, **kwargs)
        loading.watch.measure(model)
        if reported is not None:
            loading.reported = {*reported, *(loading.reported or ())}
        return reported

    def finish(self, model: nn.Module) -> weights.Loading | None:
        """Stops watching, and returns how the model was loaded, or None if that was not seen."""
        self._is_finished = True
        loading = self._loadings.get(model)
        self._loadings.clear()
        return loading
