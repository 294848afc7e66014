"""Holds a checkpoint's tensors against those that its model reads. Anything amiss is refused."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod
from typing import Any

from vllm.config import LoadConfig, VllmConfig

from vllm_ascend_spec.ascend import refusals
from vllm_ascend_spec.ascend.checkpoint import targets
from vllm_ascend_spec.ascend.quantization.formats import modelslim
from vllm_ascend_spec.ascend.quantization.formats.base import (
    QuantFormat,
    UnservedError,
    is_projection,
)
from vllm_ascend_spec.speculation.catalog import Method, method_of
from vllm_ascend_spec.speculation.checkpoint import files
from vllm_ascend_spec.speculation.checkpoint import heads as drafters
from vllm_ascend_spec.speculation.checkpoint.expected import Expected
from vllm_ascend_spec.speculation.checkpoint.files import Weights
from vllm_ascend_spec.speculation.methods.mtp.layers import MTP_LAYERS, no_weights

# How the names end of tensors that any model may have and none needs.
_NEVER_READ = (
    "rotary_emb.inv_freq",
    "rotary_emb.cos_cached",
    "rotary_emb.sin_cached",
    # Calibrated for a quantized KV cache, which we do not serve.
    "self_attn.q_scale",
    "self_attn.k_scale",
    "self_attn.v_scale",
)
_FLOATS = ("BF16", "F16", "F32", "F64")
_NAMES_SHOWN = 4
_REMEDY = "Its config.json and its weights must be of one model. Download them again."


def _listed(names: Iterable[str]) -> str:
    names = sorted(names)
    rest = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {rest:,} more" if rest > 0 else "")


@dataclass
class Checkpoint:
    model: Any  # its ModelConfig
    spec: Any = None  # the SpeculativeConfig, if it is the drafter's

    def __post_init__(self) -> None:
        self._method = self.spec and method_of(self.spec)
        self.layout: QuantFormat | None = VllmConfig.get_quantization_config(
            self.model, LoadConfig()
        )

    @property
    def mtp_prefix(self) -> str | None:
        """An MTP layer answers only for its own part of the files."""
        if self._method != Method.MTP:
            return None
        target = self.spec.target_model_config
        return MTP_LAYERS[target.architectures[0]].prefix_in(target.hf_text_config)

    def read(self, load_config: LoadConfig) -> Weights | None:
        return files.read(self.model.model, self.model.revision, load_config, self.mtp_prefix)

    def name_to_load(self, name: str) -> str | None:
        """None for a tensor that is known by its name alone to be spare."""
        if name.endswith(_NEVER_READ):
            return None
        return self.layout.name_to_load(name) if self.layout else name

    def account_for(self, weights: Weights) -> set[str]:
        """Returns the names of the spare tensors."""
        own = weights.under(self.mtp_prefix) if self.mtp_prefix else weights
        if self.mtp_prefix and not own.headers:
            raise no_weights(self.model.model, self.mtp_prefix)
        expected = self._expected(own)
        found: dict[str, str] = {}  # the model's name for each tensor -> its name in the files
        spare: set[str] = set()
        for name in own.headers:
            if name.startswith(expected.spare) or not (new := self.name_to_load(name)):
                spare.add(name)
            else:
                found[expected.same_as(new)] = name
        try:
            self._check_types(own, found, expected)
        except UnservedError as error:
            raise refusals.unserved_format(str(error), self.model) from None
        if self.layout:
            self._add_quantization(own, found, expected)
        self._check_shapes(own, found, expected)
        if missing := expected.required.keys() - found.keys():
            names = map(self.layout.saved_as, missing) if self.layout else missing
            raise ValueError(f"{self._title} lacks the weights {_listed(names)}. {_REMEDY}")
        known = expected.required | expected.optional
        unread = {name for new, name in found.items() if new not in known}
        # Quantizers give a bias to layers that need none. Leaving one of zeros out changes nothing.
        if lost := {name for name in unread if not name.endswith(".bias") or own.value(name).any()}:
            raise ValueError(
                f"{self._title} has weights that nothing would read: {_listed(lost)}. Use a "
                "checkpoint in a layout that docs/checkpoints.md lists, with its own config.json."
            )
        return spare | unread

    @property
    def _title(self) -> str:
        if self.spec is None:
            return f"The model {self.model.model}"
        return f"The drafter {self.model.model} (method {self._method})"

    def _expected(self, weights: Weights) -> Expected:
        if self._method == Method.MTP:
            return targets.mtp_layer(self.spec.target_model_config, weights)
        return drafters.HEADS.get(self._method, targets.whole_model)(self.model, weights)

    def _check_types(self, weights: Weights, found: dict[str, str], expected: Expected) -> None:
        """vLLM casts whatever it finds to the type of its parameter."""
        for name in found.keys() & (expected.required.keys() | expected.optional.keys()) - {"d2t"}:
            dtype, layer = weights.headers[found[name]].dtype, name.removesuffix(".weight")
            is_labelled = self.layout and is_projection(layer) and self.layout.scheme_named(layer)
            if dtype not in (*_FLOATS, "I8"):
                raise UnservedError(f"{dtype} weights, such as {name}")
            if dtype == "I8" and not (name.endswith(".weight") and is_projection(layer)):
                raise UnservedError(f"an int8 {name}")
            if dtype == "I8" and not is_labelled:
                raise ValueError(
                    f"{name} of {self.model.model} is int8, but neither a {modelslim.DESCRIPTION} "
                    "nor config.json says so. Put the file that came with the weights beside them."
                )

    def _add_quantization(
        self, weights: Weights, found: dict[str, str], expected: Expected
    ) -> None:
        """The tensors beside each int8 weight, and the biases that smoothing has added."""
        assert self.layout is not None
        for name, shape in list(expected.required.items()):
            layer = name.removesuffix(".weight")
            if self.layout.adds_bias_to(layer):
                expected.required[f"{layer}.bias"] = shape[:1]
            if name in found and weights.headers[found[name]].dtype == "I8":
                scheme = self.layout.scheme_named(layer)
                assert scheme is not None
                for kinds, shapes in (
                    (scheme.required, expected.required),
                    (scheme.optional, expected.optional),
                ):
                    for beside in (f"{layer}.{kind}" for kind in kinds):
                        # It has a value for each output or one for all, in any shape.
                        given = weights.headers[found[beside]].shape if beside in found else ()
                        shapes[beside] = given if prod(given) in (1, shape[0]) else (shape[0], 1)

    def _check_shapes(self, weights: Weights, found: dict[str, str], expected: Expected) -> None:
        known = expected.required | expected.optional
        for name in sorted(found.keys() & known.keys()):
            if (header := weights.headers[found[name]]).shape != known[name]:
                raise ValueError(
                    f"The file {header.file} has {found[name]} of shape {list(header.shape)}, "
                    f"where {list(known[name])} is needed. {_REMEDY}"
                )


def check_target(config: VllmConfig) -> None:
    """Before an engine starts, if that takes no download. Each worker checks in any case."""
    target = Checkpoint(config.model_config)
    if files.is_on_this_machine(target.model.model) and (found := target.read(config.load_config)):
        if "lm_head.weight" in found:
            _untie(target.model)
        target.account_for(found)


def _untie(model: Any) -> None:
    """An output layer in the files outranks `tie_word_embeddings`. vLLM sees to that only for
    safetensors. It ties the two again if they turn out equal."""
    if getattr(model.hf_config, "tie_word_embeddings", False):
        model.hf_config.tie_word_embeddings = model.hf_text_config.tie_word_embeddings = False
        model.word_embeddings_untied_by_checkpoint = True
