"""Replaces the target's weights in place, so that every graph stays valid.

vLLM's layerwise reload does the work: it collects a layer's tensors, has the layer pack them, and
copies the result over the old weights. An *update* is open from its first tensor until the model is
next used, because verl calls `load_weights` once for each bucket and never says which is the last.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from fnmatch import fnmatch
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import nn
from vllm.config import ModelConfig, set_current_vllm_config
from vllm.lora.layers import BaseLayerWithLoRA
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.reload import finish_reload, start_reload
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from vllm_ascend_spec import upstream
from vllm_ascend_spec.ascend.checkpoint.accounting import Checkpoint
from vllm_ascend_spec.ascend.checkpoint.loading import Stream, accounted, unaccounted_load
from vllm_ascend_spec.ascend.updates.mtp_layer import MtpUpdate
from vllm_ascend_spec.ascend.updates.sleep import WEIGHTS, Sleep
from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.speculation import new_weights
from vllm_ascend_spec.speculation.checkpoint import files
from vllm_ascend_spec.speculation.checkpoint.names import NEVER_NEEDED, some_of
from vllm_ascend_spec.speculation.methods import borrowed
from vllm_ascend_spec.upstream.reloading import Reloaded


class Reloader:
    """Takes over the `load_weights` of a runner's loaded target."""

    def __init__(self, runner: GPUModelRunner, sleep: Sleep) -> None:
        self._runner = runner
        self._sleep = sleep
        self._config = runner.vllm_config
        self._target: nn.Module = runner.model
        self._drafter: nn.Module | None = runner.get_draft_model()
        spec = self._config.speculative_config
        self._mtp_prefix: str | None = None  # It is set if the drafter is in the target's files.
        if self._drafter and spec.draft_model_config.model == self._config.model_config.model:
            self._mtp_prefix = Checkpoint(spec.draft_model_config, spec).mtp_prefix
        self._has_random_drafter = bool(self._drafter) and (
            (spec.draft_load_config or self._config.load_config).load_format == "dummy"
        )
        self._is_open = False
        # These tell where one update in buckets ends and the next begins, with no step between.
        self._names_seen: set[str] = set()
        self._latest_number = self._open_number = 0
        self._mtp: MtpUpdate | None = None
        # The id of each parameter that must be reloaded before the next step -> its name.
        self._unusable: dict[int, str] = {}
        self._why_unusable = ""
        upstream.decorate(self._target, "load_weights", self._load_bucket)

    @property
    def can_reload(self) -> bool:
        return self._config.model_config.quantization is None

    def discard(self, kept_patterns: Sequence[str]) -> set[int]:
        """Gives up the target's parameters until they are reloaded. Returns their addresses."""
        lost = {
            name: parameter
            for name, parameter in self._target.named_parameters()
            if not any(fnmatch(name, pattern) for pattern in kept_patterns)
        }
        self._require_reload("Sleep at level 2 has discarded the weights", lost)
        return {each.untyped_storage().data_ptr() for each in lost.values()}

    def _require_reload(self, why: str, parameters: Mapping[str, nn.Parameter]) -> None:
        self._unusable |= {id(each): name for name, each in parameters.items()}
        self._why_unusable = why

    def reload_from_stream(self, stream: Stream) -> None:
        self.finish_update()
        self._load(lambda: self._load_target(stream))
        self.prepare_for_use()

    def reload_from_files(self, path: str | None) -> None:
        """Reloads a checkpoint, after checking the whole of it. None means the present one."""
        self._check_format()
        model = self._config.model_config
        source = self._moved(model, path)
        load_config = copy(self._config.load_config)
        if load_config.load_format == "dummy":
            load_config.load_format = "auto"

        def read(checkpoint: Checkpoint, module: nn.Module | None) -> Stream:
            stream = get_model_loader(load_config).get_all_weights(source, module)
            return accounted(checkpoint, load_config, stream)

        of_target: Stream = read(Checkpoint(source), self._target)
        of_mtp: Stream = ()
        if prefix := self._mtp_prefix:
            found = files.read(source.model, source.revision, load_config, prefix)
            if found is None or found.under(prefix).headers:
                spec = self._config.speculative_config
                drafter = self._moved(spec.draft_model_config, source.model)
                of_mtp = read(Checkpoint(drafter, spec), self._drafter)

        def load() -> None:
            self._load_target(of_target, with_mtp=False)
            for name, tensor in of_mtp if self._mtp else ():
                self._mtp.load(name, tensor)  # type: ignore[union-attr]

        self.finish_update()
        self._load(load)
        model.model, model.model_weights, model.revision = source.model, "", source.revision
        self.prepare_for_use()

    @staticmethod
    def _moved(model: ModelConfig, path: str | None) -> ModelConfig:
        moved = copy(model)
        if path not in (None, model.model):
            moved.model, moved.model_weights, moved.revision = path, "", None
        return moved

    def _load_bucket(self, _: object, weights: Stream) -> set[str]:
        # A layer's tensors are held until its last has come, and the sender may reuse its buffer.
        own = ((name, tensor.clone()) for name, tensor in weights)
        loaded: set[str] = set()
        for number, part in groupby(own, key=lambda each: self._update_number(each[0])):
            if number != self._open_number:
                self.finish_update()
                self._open_number = number
            loaded |= self._load(partial(self._load_target, part)) or set()
        return loaded

    def _update_number(self, name: str) -> int:
        """A tensor that comes a second time begins the next update: its layer is packed by now."""
        if name in self._names_seen:
            self._names_seen.clear()
            self._latest_number += 1
        self._names_seen.add(name)
        return self._latest_number

    def _load_target(self, stream: Stream, with_mtp: bool = True) -> set[str] | None:
        # A trainer that uses PEFT names a weight by its place under the adapter's wrapper.
        renamed = ((name.replace(".base_layer.", "."), tensor) for name, tensor in stream)
        stream = (each for each in renamed if not each[0].endswith(NEVER_NEEDED))
        if self._mtp and with_mtp:
            stream = self._mtp.passing(stream)
        with _without_adapters(self._target):
            return unaccounted_load(self._target)(stream)

    def _check_format(self) -> None:
        if not self.can_reload:
            raise ValueError(
                "vllm-ascend-spec reloads only weights that are not quantized, and "
                f"{self._config.model_config.model} is. Restart the engine on the new checkpoint."
            )

    def _load(self, work: Callable[[], Any]) -> Any:
        """Does some of an update's loading, and opens the update if this is the first."""
        self._check_format()
        self._sleep.check_awake(WEIGHTS)
        with set_current_vllm_config(self._config), torch.no_grad():
            if not self._is_open:
                self._open()
            new_weights.announce(self._runner)
            try:
                return work()
            except BaseException:
                if self._close():  # Some layers are new, and the others are old.
                    parameters = dict(self._target.named_parameters())
                    self._require_reload("An update of the weights has failed", parameters)
                raise

    def _models(self) -> list[nn.Module]:
        return [self._target, self._drafter] if self._mtp and self._drafter else [self._target]

    def _open(self) -> None:
        torch.accelerator.synchronize()  # A step in flight still reads the weights.
        if self._mtp_prefix:
            self._mtp = MtpUpdate(self._runner.speculator, self._target, self._mtp_prefix)
        for model in self._models():
            start_reload(model)
        self._is_open = True

    def _close(self) -> bool:
        """Ends the open update, and tells whether it has changed anything."""
        layers = dict.fromkeys(each for model in self._models() for each in model.modules())
        outcomes = {layer: upstream.settle_reloaded_layer(layer) for layer in layers}
        with set_current_vllm_config(self._config), torch.no_grad():
            for model in self._models():
                finish_reload(model, self._config.model_config, self._runner.device)
            self._is_open = False
            self._follow_target()
        names = {id(p): name for model in self._models() for name, p in model.named_parameters()}
        for layer, outcome in outcomes.items():
            for parameter in layer.parameters(recurse=False):
                if outcome is Reloaded.WHOLE:
                    self._unusable.pop(id(parameter), None)
                elif outcome is Reloaded.IN_PART:
                    why = "An update has brought only a part of a layer"
                    self._require_reload(why, {names[id(parameter)]: parameter})
        if self._mtp and self._mtp.has_begun:
            self._has_random_drafter = False
        return any(outcome is not Reloaded.NOT_AT_ALL for outcome in outcomes.values())

    def _follow_target(self) -> None:
        """Brings up to date whatever is derived from a layer other than its own."""
        if self._drafter:
            borrowed.copy_again(self._drafter)
        for model in filter(None, (self._target, self._drafter)):
            for layer in model.modules():
                if isinstance(layer, ParallelLMHead):  # It may be tied to an embedding, or a copy.
                    layer.quant_method.process_weights_after_loading(layer)

    def finish_update(self) -> None:
        """Ends the open update, if there is one. What the drafter has learnt is forgotten."""
        if not self._is_open:
            return
        self._close()
        if self._runner.speculator is not None:
            with torch.inference_mode():
                self._runner.speculator.reset_state()
        if self._has_random_drafter:
            logger.warning_once(
                "The drafter still has the random weights of --load-format dummy, so no draft will "
                'be accepted. Add "draft_load_config": {"load_format": "auto"} to the settings.'
            )
        elif self._mtp and not self._mtp.has_begun:
            logger.warning_once("The new weights have no MTP layer, so the old one is kept.")

    def prepare_for_use(self) -> None:
        """Raises an error rather than let a step run on weights that are missing or mixed."""
        self.finish_update()
        self._names_seen.clear()
        if self._unusable:
            raise RuntimeError(
                f"{self._why_unusable}, and {some_of(self._unusable.values())} cannot be used. "
                "Reload all the weights before the next request."
            )


@contextmanager
def _without_adapters(model: nn.Module) -> Iterator[None]:
    """Takes LoRA's wrappers out of the model, which then has the checkpoint's names."""
    wrappers = {n: each for n, each in model.named_modules() if isinstance(each, BaseLayerWithLoRA)}
    for name, wrapper in wrappers.items():
        model.set_submodule(name, wrapper.base_layer)
    try:
        yield
    finally:
        for name, wrapper in wrappers.items():
            model.set_submodule(name, wrapper)
