"""Each method's vLLM `SpeculatorConfig`, made from its record when vLLM first asks for it."""

from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, ClassVar

from vllm.config.speculative import SpeculativeConfig, _yarn_cache_positions
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.worker.gpu.spec_decode.speculator_config import DraftModelSpeculatorConfig

from vllm_ascend_spec.speculation.backend import current_backend
from vllm_ascend_spec.speculation.catalog import Method, Record
from vllm_ascend_spec.speculation.methods.block import config as block_config
from vllm_ascend_spec.speculation.methods.mtp.layers import mtp_layer_of

if TYPE_CHECKING:
    from transformers import PretrainedConfig

_PACKAGE = "vllm_ascend_spec.speculation."
# vLLM applies such a function to a drafter's config.json. It must be picklable.
_HfOverride = Callable[["PretrainedConfig"], "PretrainedConfig"]


def _adapt_drafter(
    vllm_override: _HfOverride, record: Record, config: "PretrainedConfig"
) -> "PretrainedConfig":
    """Returns the config of a drafter with its own checkpoint, as vLLM is to read it."""
    # If the drafter's family has an MTP layer, vLLM rewrites the config to describe that layer
    # alone. These keys restore the whole model.
    identity = ("model_type", "architectures", "num_hidden_layers") if mtp_layer_of(config) else ()
    whole_model = {key: getattr(config, key) for key in identity}
    config = vllm_override(config)
    if whole_model:  # vLLM would hold the draft length to a multiple of its number of MTP layers.
        config.update(whole_model | {"n_predict": None})
    # vLLM gives the drafter the target's YaRN scaling, but does not extend its context to match.
    if stretched := _yarn_cache_positions(config):
        config.max_position_embeddings = max(
            getattr(config, "max_position_embeddings", 0), stretched
        )
    current_backend().relabel_head(record, config)
    return config


def _adapt_mtp_layer(vllm_override: _HfOverride, config: "PretrainedConfig") -> "PretrainedConfig":
    """Returns the config of the target's MTP layer, with the number of such layers set to one.

    ascend/settings/mtp.py has found a layer already. It may have done so only through
    --hf-overrides, of which vLLM passes only the RoPE keys on to a drafter.
    """
    if layer := mtp_layer_of(config):
        setattr(config.get_text_config(), layer.count_key, 1)
    return vllm_override(config)


def _adapt_block_head(
    vllm_override: _HfOverride, model: str, revision: str | None, config: "PretrainedConfig"
) -> "PretrainedConfig":
    return block_config.adapt(vllm_override(config), model, revision)


class DrafterConfig(DraftModelSpeculatorConfig):
    """The config of a method with weights."""

    record: ClassVar[Record]
    # This turns off vLLM's check of the vocabularies. speculation/settings/drafters.py compares
    # them instead, and allows for padding.
    draft_has_own_vocab = False

    @property
    def max_model_len(self) -> None:
        """Always None, since vLLM would cut the whole server's context to a limit given here."""

    @property
    def context_limit(self) -> int | None:
        """The longest request that gets draft tokens, or None if the server's limit comes first."""
        spec = self.spec_config
        limit = spec.max_model_len or super().max_model_len
        return limit if limit and limit < spec.target_model_config.max_model_len else None

    @classmethod
    def draft_hf_overrides(cls, spec: SpeculativeConfig) -> _HfOverride:
        return partial(_adapt_drafter, super().draft_hf_overrides(spec), cls.record)

    @classmethod
    def resolve_num_speculative_tokens(cls, spec: SpeculativeConfig) -> None:
        if cls.record.stages is None:
            return super().resolve_num_speculative_tokens(spec)
        stages = getattr(spec.draft_model_config.hf_config, cls.record.stages)
        spec.num_speculative_tokens = spec.num_speculative_tokens or stages
        if spec.num_speculative_tokens > stages:
            unit = "drafts in its block" if cls.record.one_pass else "stages"
            raise ValueError(
                f"num_speculative_tokens is {spec.num_speculative_tokens}, but the drafter "
                f"{spec.model} has {stages} {unit}. Ask for at most {stages}."
            )


class InTargetConfig(DrafterConfig):
    """The config of an MTP layer. vLLM builds the layer from the target's config, and by default
    loads it from the target's checkpoint."""

    @property
    def context_limit(self) -> int | None:
        return super().context_limit if self.spec_config.max_model_len else None

    @classmethod
    def default_model(cls, spec: SpeculativeConfig) -> str | None:
        # vLLM would read the layer from the Hub's newest revision, whichever the target's is.
        spec.revision = spec.revision or spec.target_model_config.revision
        spec.code_revision = spec.code_revision or spec.target_model_config.code_revision
        return super().default_model(spec)

    @classmethod
    def draft_hf_overrides(cls, spec: SpeculativeConfig) -> _HfOverride:
        return partial(_adapt_mtp_layer, super(DrafterConfig, cls).draft_hf_overrides(spec))


class BlockConfig(DrafterConfig):
    """The config of a DFlash or DSpark head."""

    @property
    def speculator_class(self) -> str:
        variant = self.record.variants.get(self.spec_config.draft_model_config.architecture)
        return _PACKAGE + (variant or self.record).proposer

    @classmethod
    def draft_hf_overrides(cls, spec: SpeculativeConfig) -> _HfOverride:
        return partial(
            _adapt_block_head, super().draft_hf_overrides(spec), spec.model, spec.revision
        )


@cache
def __getattr__(name: str) -> type:
    """Builds the class that `config_class_of` names, such as `EAGLE3`."""
    if name not in Method.__members__:
        raise AttributeError(name)
    record = Method[name].record
    theirs = resolve_obj_by_qualname(f"vllm.v1.worker.gpu.spec_decode.{record.config}")
    members: dict[str, object] = {"record": record}
    if not record.variants:  # Otherwise the checkpoint decides.
        members["speculator_class"] = _PACKAGE + record.proposer
    ours = InTargetConfig if record.in_target else BlockConfig if record.one_pass else DrafterConfig
    bases = (ours, theirs) if record.has_weights else (theirs,)
    return type(name, bases, members | {"__module__": __name__})
