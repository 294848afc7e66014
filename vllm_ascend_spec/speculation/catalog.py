"""One record a method. docs/adding-a-method.md says what each field decides."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

ADAPTIVE_LENGTH = "adaptive_length"
SHARE_REPLIES = "share_replies"
WITH_LOOKUP = "with_lookup"
DRAFT_VOCABULARY = "draft_vocabulary"
# The keys that we add to --speculative-config, with their types. vLLM is not shown them.
DRAFTER_OPTIONS: dict[str, type] = {WITH_LOOKUP: bool, DRAFT_VOCABULARY: str}
OUR_OPTIONS: dict[str, type] = {ADAPTIVE_LENGTH: bool, SHARE_REPLIES: bool, **DRAFTER_OPTIONS}

DRAFTS_A_BLOCK = (
    "drafts_a_block"  # speculation/methods/block/config.py adds this key to a head's config
)
LOSSLESS_RULES = ("standard", "block")
DRAFTER_KEYS = (
    "model",
    "subfolder",
    "revision",
    "code_revision",
    "draft_load_config",
    "draft_sample_method",
    "draft_tensor_parallel_size",
    "enforce_eager",
    "max_model_len",
    *DRAFTER_OPTIONS,
)


@dataclass(frozen=True)
class Record:
    proposer: str  # its class, under speculation/
    config: str  # the `SpeculatorConfig` that it behaves like, under vLLM's spec_decode/
    keys: tuple[str, ...] = DRAFTER_KEYS  # the settings that it reads, beside every method's
    spellings: tuple[str, ...] = ()  # other names that users type
    needs_length: bool = True  # num_speculative_tokens has no default
    heads: tuple[str, ...] = ()  # architectures of checkpoints that read the target's states
    head_mark: str | None = None  # a key of config.json that only its heads have
    weight_mark: str | None = None  # how a weight's name ends. The last method that fits wins
    stages: str | None = None  # the key of config.json that holds the most that it can draft
    one_pass: bool = False  # makes all its drafts at once, so their number does not change its cost
    in_target: bool = False  # its weights are in the target's checkpoint, unless `model` is given
    can_skip_forward: bool = (
        False  # skips its passes while no draft is wanted, and catches up later
    )
    suggested: Mapping[str, Any] = field(default_factory=dict)  # settings for `bench` and `check`
    tiny_head_config: Mapping[str, Any] = field(
        default_factory=dict
    )  # its config, over the target's

    @property
    def has_weights(self) -> bool:
        return "model" in self.keys

    @property
    def has_own_checkpoint(self) -> bool:
        return self.has_weights and not self.in_target

    @property
    def fills_kv_cache_by_passes(self) -> bool:
        """Such a drafter makes its first forward pass even when no draft token is wanted. A block
        head's cache takes no pass, and an MLP has none."""
        return self.has_weights and not self.stages

    @property
    def drafts_for_a_guest(self) -> bool:
        """Where the platform's own would not do. A block needs our attention."""
        return self.has_own_checkpoint and not self.one_pass


_TRIAL_BLOCK = {
    "num_hidden_layers": 1,
    "block_size": 8,
    "mask_token_id": 1,
    "target_layer_ids": [0, 1],
}


class Method(StrEnum):
    record: Record

    def __new__(cls, name: str, record: Record | None = None) -> "Method":
        member: Any = str.__new__(cls, name)
        member._value_, member.record = name, record
        return member

    NGRAM = "ngram", Record(
        "lookup.ngram.NgramProposer",
        "ngram.config.NgramSpeculatorConfig",
        keys=("prompt_lookup_min", "prompt_lookup_max"),
        spellings=("ngram_gpu",),
        suggested={"prompt_lookup_min": 2, "prompt_lookup_max": 5},
    )  # fmt: skip
    SUFFIX = "suffix", Record(
        "lookup.suffix.SuffixProposer",
        "suffix.config.SuffixSpeculatorConfig",
        keys=(
            "suffix_decoding_max_tree_depth",
            "suffix_decoding_max_cached_requests",
            "suffix_decoding_corpus_tokens",
            SHARE_REPLIES,
        ),
        needs_length=False,
    )  # fmt: skip
    DRAFT_MODEL = "draft_model", Record(
        "methods.draft_model.proposer.DraftModelProposer",
        "standalone_ar.config.StandaloneARSpeculatorConfig",
        can_skip_forward=True,
    )  # fmt: skip
    EAGLE = "eagle", Record(
        "methods.eagle.proposer.EagleProposer",
        "eagle.config.EagleSpeculatorConfig",
        heads=("EagleLlamaForCausalLM",),
        weight_mark="fc.weight",
        tiny_head_config={"num_hidden_layers": 1},
    )  # fmt: skip
    EAGLE3 = "eagle3", Record(
        "methods.eagle.proposer.Eagle3Proposer",
        "eagle.config.Eagle3SpeculatorConfig",
        heads=("Eagle3LlamaForCausalLM", "LlamaForCausalLMEagle3", "Eagle3Qwen3ForCausalLM"),
        head_mark="draft_vocab_size",  # its authors label their heads as plain Llama
        weight_mark="hidden_norm.weight",
        tiny_head_config={
            "num_hidden_layers": 1,
            "draft_vocab_size": 128,
            "eagle_aux_hidden_state_layer_ids": [0, 1, 2],
        },
    )  # fmt: skip
    MLP_SPECULATOR = "mlp_speculator", Record(
        "methods.mlp.proposer.MlpProposer",
        "speculator_config.DraftModelSpeculatorConfig",
        needs_length=False,
        heads=("MLPSpeculatorPreTrainedModel",),
        stages="n_predict",
        tiny_head_config={"model_type": "mlp_speculator"},
    )  # fmt: skip
    MTP = "mtp", Record(
        "methods.mtp.proposer.MtpProposer",
        "mtp.config.MTPSpeculatorConfig",
        in_target=True,
    )  # fmt: skip
    DFLASH = "dflash", Record(
        "methods.block.proposer.DFlashProposer",
        "dflash.config.DFlashSpeculatorConfig",
        needs_length=False,
        heads=("DFlashDraftModel",),
        stages=DRAFTS_A_BLOCK,
        one_pass=True,
        tiny_head_config=_TRIAL_BLOCK | {"architectures": ["DFlashDraftModel"]},
    )  # fmt: skip
    DSPARK = "dspark", Record(
        "methods.block.proposer.DSparkProposer",
        "dspark.config.DSparkSpeculatorConfig",
        needs_length=False,
        heads=("Qwen3DSparkModel",),
        stages=DRAFTS_A_BLOCK,
        one_pass=True,
        tiny_head_config=_TRIAL_BLOCK | {"architectures": ["Qwen3DSparkModel"], "markov_rank": 32},
    )  # fmt: skip


# What users type -> the method.
METHODS = {name: method for method in Method for name in (method.value, *method.record.spellings)}
HEADS = {architecture: method for method in Method for architecture in method.record.heads}
# A guest leaves vLLM's names alone, so there our drafters go by this and their own.
ALIAS = "ascend_spec_"


def config_class_of(method: Method) -> str:
    return f"vllm_ascend_spec.speculation.methods.configs.{method.name}"


def method_of(speculative_config: Any) -> str:
    return (speculative_config.custom_method or speculative_config.method).removeprefix(ALIAS)


def record_of(method: str | None) -> Record | None:
    """None for a method that is not in this package."""
    return METHODS[method].record if method in METHODS else None
