"""Each method's vLLM `SpeculatorConfig`, made from its record when vLLM first asks for it."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, ClassVar

from vllm.config.speculative import _yarn_cache_positions
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.worker.gpu.spec_decode.speculator_config import DraftModelSpeculatorConfig

from vllm_ascend_spec.speculation.backend import current_backend
from vllm_ascend_spec.speculation.catalog import Method, Record
from vllm_ascend_spec.speculation.methods.block import config as block_config
from vllm_ascend_spec.speculation.methods.mtp.layers import mtp_layer_of


def _adapted(theirs: Callable[[Any], Any], record: Record, config: Any) -> Any:
    """A drafter's config.json, as vLLM is to read it."""
    # vLLM takes any checkpoint of a family with an MTP layer for that layer alone.
    identity = ("model_type", "architectures", "num_hidden_layers") if mtp_layer_of(config) else ()
    whole = {key: getattr(config, key) for key in identity}
    config = theirs(config)
    config.update(whole)
    # vLLM stretches the drafter's positions like the target's, but leaves its context short.
    if stretched := _yarn_cache_positions(config):
        config.max_position_embeddings = max(
            getattr(config, "max_position_embeddings", 0), stretched
        )
    current_backend().relabel_head(record, config)
    return config


def _one_layer(theirs: Callable[[Any], Any], config: Any) -> Any:
    """ascend/settings/mtp.py found one, perhaps by --hf-overrides, which vLLM keeps from a drafter."""
    if layer := mtp_layer_of(config):
        setattr(config.get_text_config(), layer.count_key, 1)
    return theirs(config)


def _block(theirs: Callable[[Any], Any], model: str, revision: str | None, config: Any) -> Any:
    return block_config.adapt(theirs(config), model, revision)


class DrafterConfig(DraftModelSpeculatorConfig):
    """A method with weights."""

    record: ClassVar[Record]
    draft_has_own_vocab = (
        False  # speculation/settings/drafters.py compares them, and allows for padding
    )

    @property
    def max_model_len(self) -> None:
        """vLLM would cut the whole server's context to a limit given here."""

    @property
    def context_limit(self) -> int | None:
        """The longest request that gets drafts."""
        spec = self.spec_config
        limit = spec.max_model_len or super().max_model_len
        return limit if limit and limit < spec.target_model_config.max_model_len else None

    @classmethod
    def draft_hf_overrides(cls, spec: Any) -> Callable[[Any], Any]:
        return partial(_adapted, super().draft_hf_overrides(spec), cls.record)

    @classmethod
    def resolve_num_speculative_tokens(cls, spec: Any) -> None:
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
    """A layer that vLLM builds from the target's config, and by default loads from its files."""

    @property
    def context_limit(self) -> int | None:
        return super().context_limit if self.spec_config.max_model_len else None

    @classmethod
    def default_model(cls, spec: Any) -> str | None:
        # vLLM would read the layer from the Hub's newest revision, whichever the target's is.
        spec.revision = spec.revision or spec.target_model_config.revision
        spec.code_revision = spec.code_revision or spec.target_model_config.code_revision
        return super().default_model(spec)

    @classmethod
    def draft_hf_overrides(cls, spec: Any) -> Callable[[Any], Any]:
        return partial(_one_layer, super(DrafterConfig, cls).draft_hf_overrides(spec))


class BlockConfig(DrafterConfig):
    @classmethod
    def draft_hf_overrides(cls, spec: Any) -> Callable[[Any], Any]:
        return partial(_block, super().draft_hf_overrides(spec), spec.model, spec.revision)


@cache
def __getattr__(name: str) -> type:
    if name not in Method.__members__:
        raise AttributeError(name)
    record = Method[name].record
    theirs = resolve_obj_by_qualname(f"vllm.v1.worker.gpu.spec_decode.{record.config}")
    members = {
        "speculator_class": f"vllm_ascend_spec.speculation.{record.proposer}",
        "record": record,
    }
    ours = InTargetConfig if record.in_target else BlockConfig if record.one_pass else DrafterConfig
    bases = (ours, theirs) if record.has_weights else (theirs,)
    return type(name, bases, members | {"__module__": __name__})
