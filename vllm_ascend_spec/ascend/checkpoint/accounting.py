"""Compares a checkpoint's tensors with those that its model reads, and refuses any mismatch."""

from collections.abc import Callable
from dataclasses import dataclass

from vllm.config import LoadConfig, ModelConfig, SpeculativeConfig, VllmConfig

from vllm_ascend_spec.ascend import refusals
from vllm_ascend_spec.ascend.checkpoint import targets
from vllm_ascend_spec.ascend.quantization import QUANTIZED_DTYPES
from vllm_ascend_spec.ascend.quantization.formats import modelslim
from vllm_ascend_spec.ascend.quantization.formats.base import (
    QuantFormat,
    UnservedError,
    is_projection,
)
from vllm_ascend_spec.speculation.catalog import Method, method_of
from vllm_ascend_spec.speculation.checkpoint import files
from vllm_ascend_spec.speculation.checkpoint.expected import Expected
from vllm_ascend_spec.speculation.checkpoint.files import Weights
from vllm_ascend_spec.speculation.checkpoint.names import NEVER_NEEDED, some_of
from vllm_ascend_spec.speculation.methods.block.tensors import dflash_tensors, dspark_tensors
from vllm_ascend_spec.speculation.methods.eagle.tensors import eagle3_tensors, eagle_tensors
from vllm_ascend_spec.speculation.methods.mlp.tensors import mlp_tensors
from vllm_ascend_spec.speculation.methods.mtp.layers import MTP_LAYERS, missing_weights_error

_HEAD_TENSORS: dict[str, Callable[[ModelConfig, Weights], Expected]] = {
    Method.EAGLE: eagle_tensors,
    Method.EAGLE3: eagle3_tensors,
    Method.MLP_SPECULATOR: mlp_tensors,
    Method.DFLASH: dflash_tensors,
    Method.DSPARK: dspark_tensors,
}
_FLOATS = ("BF16", "F16", "F32", "F64")
_REMEDY = "Its config.json and its weights must be of one model. Download them again."


@dataclass
class Checkpoint:
    """The checkpoint of a target or of a drafter."""

    model: ModelConfig
    spec: SpeculativeConfig | None = None  # given only for a drafter

    def __post_init__(self) -> None:
        self._method = self.spec and method_of(self.spec)
        self.quant_format: QuantFormat | None = VllmConfig.get_quantization_config(
            self.model, LoadConfig()
        )

    @property
    def mtp_prefix(self) -> str | None:
        """The prefix of an MTP drafter's tensors, which are all that it accounts for, or None."""
        if self.spec is None or self._method != Method.MTP:
            return None
        target = self.spec.target_model_config
        return MTP_LAYERS[target.architectures[0]].prefix_in(target.hf_text_config)

    def read(self, load_config: LoadConfig) -> Weights | None:
        return files.read(self.model.model, self.model.revision, load_config, self.mtp_prefix)

    def name_to_load(self, name: str) -> str | None:
        """Returns the model's name for a tensor, or None if its name shows that it is spare."""
        if name.endswith(NEVER_NEEDED):
            return None
        return self.quant_format.name_to_load(name) if self.quant_format else name

    def account_for(self, weights: Weights) -> set[str]:
        """Returns the names of the spare tensors. Raises if any other is missing or unexpected."""
        own = weights.under(self.mtp_prefix) if self.mtp_prefix else weights
        if self.mtp_prefix and not own.headers:
            raise missing_weights_error(self.model.model, self.mtp_prefix)
        expected = self._expected(own)
        found: dict[str, str] = {}  # the model's name for each tensor -> its name in the files
        spare: set[str] = set()
        for name in own.headers:
            if name.startswith(expected.spare) or not (new_name := self.name_to_load(name)):
                spare.add(name)
            else:
                found[expected.same_as(new_name)] = name
        try:
            self._check_types(own, found, expected)
        except UnservedError as error:
            raise refusals.unserved_format(str(error), self.model) from None
        if self.quant_format:
            self._add_quantization(own, found, expected)
        self._check_shapes(own, found, expected)
        if missing := expected.required.keys() - found.keys():
            names = map(self.quant_format.saved_as, missing) if self.quant_format else missing
            raise ValueError(f"{self._title} lacks the weights {some_of(names)}. {_REMEDY}")
        known = expected.required | expected.optional
        unread = {name for new_name, name in found.items() if new_name not in known}
        # Quantizers give a bias to layers that need none. An all-zero bias is safe to drop.
        if lost := {name for name in unread if not name.endswith(".bias") or own.value(name).any()}:
            raise ValueError(
                f"{self._title} has weights that nothing would read: {some_of(lost)}. Use a "
                "checkpoint in a layout that docs/checkpoints.md lists, with its own config.json."
            )
        return spare | unread

    @property
    def _title(self) -> str:
        if self.spec is None:
            return f"The model {self.model.model}"
        return f"The drafter {self.model.model} (method {self._method})"

    def _expected(self, weights: Weights) -> Expected:
        if self.spec is not None and self._method == Method.MTP:
            return targets.mtp_layer(self.spec.target_model_config, weights)
        if self._method in _HEAD_TENSORS:
            return _HEAD_TENSORS[self._method](self.model, weights)
        return targets.whole_model(self.model, weights)

    def _check_types(self, weights: Weights, found: dict[str, str], expected: Expected) -> None:
        """Refuses a tensor of the wrong type, which vLLM would silently cast to its parameter's."""
        known = expected.required.keys() | expected.optional.keys()
        for name in found.keys() & (known - {"d2t"}):  # d2t holds integer offsets of token ids.
            dtype = weights.headers[found[name]].dtype
            layer = name.removesuffix(".weight")
            scheme = None
            if self.quant_format and is_projection(layer):
                scheme = self.quant_format.scheme_named(layer)
            if dtype in _FLOATS:
                continue
            if dtype not in QUANTIZED_DTYPES:
                raise UnservedError(f"{dtype} weights, such as {name}")
            dtype_name = QUANTIZED_DTYPES[dtype]
            if not (name.endswith(".weight") and is_projection(layer)):
                raise UnservedError(f"an {dtype_name} {name}")
            if not scheme or scheme.weight_dtype != dtype:
                raise ValueError(
                    f"{name} of {self.model.model} is {dtype_name}, but neither a "
                    f"{modelslim.DESCRIPTION} nor config.json says so. Put the file that came "
                    "with the weights beside them."
                )

    def _add_quantization(
        self, weights: Weights, found: dict[str, str], expected: Expected
    ) -> None:
        """Adds to `expected` what each quantized layer stores, and the biases from smoothing."""
        assert self.quant_format is not None
        for name, shape in list(expected.required.items()):
            layer = name.removesuffix(".weight")
            if self.quant_format.adds_bias_to(layer):
                expected.required[f"{layer}.bias"] = shape[:1]
            if name not in found or weights.headers[found[name]].dtype not in QUANTIZED_DTYPES:
                continue
            scheme = self.quant_format.scheme_named(layer)
            assert scheme is not None  # `_check_types` has refused an unlabelled weight.
            for kind in ("weight", *scheme.required, *scheme.optional):
                tensor = f"{layer}.{kind}"
                found_shape = weights.headers[found[tensor]].shape if tensor in found else ()
                shapes = expected.optional if kind in scheme.optional else expected.required
                shapes[tensor] = scheme.stored_shape(kind, shape, found_shape)

    def _check_shapes(self, weights: Weights, found: dict[str, str], expected: Expected) -> None:
        known = expected.required | expected.optional
        for name in sorted(found.keys() & known.keys()):
            if (header := weights.headers[found[name]]).shape != known[name]:
                raise ValueError(
                    f"The file {header.file} has {found[name]} of shape {list(header.shape)}, "
                    f"where {list(known[name])} is needed. {_REMEDY}"
                )


def check_target(config: VllmConfig) -> None:
    """Checks a local target before the engine starts. Each worker checks it in any case."""
    target = Checkpoint(config.model_config)
    if files.is_local(target.model.model) and (found := target.read(config.load_config)):
        if "lm_head.weight" in found:
            _untie(target.model)
        target.account_for(found)


def _untie(model: ModelConfig) -> None:
    """Makes an LM head in the files take precedence over `tie_word_embeddings`.

    vLLM does so itself only for safetensors. It ties the two again if they turn out to be equal.
    """
    if getattr(model.hf_config, "tie_word_embeddings", False):
        model.hf_config.tie_word_embeddings = model.hf_text_config.tie_word_embeddings = False
        model.word_embeddings_untied_by_checkpoint = True
