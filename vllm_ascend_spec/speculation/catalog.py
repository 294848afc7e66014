"""The table of our methods, with one `Record` for each. See docs/adding-a-method.md."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vllm.config import SpeculativeConfig

ADAPTIVE_LENGTH = "adaptive_length"
GRAMMAR_DRAFTS = "grammar_drafts"
SHARE_REPLIES = "share_replies"
WITH_LOOKUP = "with_lookup"
DRAFT_VOCABULARY = "draft_vocabulary"
CORPUS = "corpus"
# The keys that we add to --speculative-config, with their types. vLLM is not shown them.
DRAFTER_OPTIONS: dict[str, type] = {WITH_LOOKUP: bool, DRAFT_VOCABULARY: str}
OUR_OPTIONS: dict[str, type] = {ADAPTIVE_LENGTH: bool, SHARE_REPLIES: bool, **DRAFTER_OPTIONS}
OUR_OPTIONS[CORPUS] = list  # of paths, or one path
OUR_OPTIONS[GRAMMAR_DRAFTS] = bool

# speculation/methods/block/config.py adds this key to the config of a DFlash or DSpark head.
# It holds the number of draft tokens in one block.
DRAFT_TOKENS_PER_BLOCK = "drafts_a_block"
DFLASH2 = "DFlash2DraftModel"  # The architecture of DFlash2's heads, whose method is `dflash`.
# vLLM counts this as a method, but it only saves a head's training data, so it is no `Method`.
EXTRACT_HIDDEN_STATES = "extract_hidden_states"
# The values of `rejection_sample_method` that preserve the target's distribution.
LOSSLESS_RULES = ("standard", "block")
# The keys of --speculative-config that a method with weights reads.
DRAFTER_KEYS = (
    "model",
    "subfolder",
    "revision",
    "code_revision",
    "draft_load_config",
    "draft_sample_method",
    "draft_temperature_scale",
    "draft_tensor_parallel_size",
    "enforce_eager",
    "max_model_len",
    *DRAFTER_OPTIONS,
)


@dataclass(frozen=True)
class Variant:
    """A kind of head that goes by its method's name, but drafts in another way."""

    title: str
    proposer: str  # as in `Record`
    tiny_head_config: Mapping[str, Any]  # the keys that it adds to the method's


@dataclass(frozen=True)
class Record:
    """What the settings, the scheduler and the tools need to know about one method."""

    # The dotted name of its `Proposer`, relative to `vllm_ascend_spec.speculation`.
    proposer: str
    # The `SpeculatorConfig` that it behaves like, relative to `vllm.v1.worker.gpu.spec_decode`.
    config: str
    # The keys of --speculative-config that it reads, beside those that every method reads.
    keys: tuple[str, ...] = DRAFTER_KEYS
    # Other names that users may give it.
    spellings: tuple[str, ...] = ()
    # `num_speculative_tokens` has no default, so the user must give it.
    needs_length: bool = True
    # The architectures of its heads, which are checkpoints that read the target's hidden states.
    heads: tuple[str, ...] = ()
    # Those of `heads` that have a proposer of their own.
    variants: Mapping[str, Variant] = field(default_factory=dict)
    # A key of config.json that only its heads have.
    head_mark: str | None = None
    # The end of a weight's name that identifies its heads. The last method that fits wins.
    weight_mark: str | None = None
    # The key of config.json that holds the most tokens that it can draft.
    stages: str | None = None
    # One forward pass makes all its draft tokens, so their number does not change its cost.
    one_pass: bool = False
    # Its weights are in the target's checkpoint, unless `model` is given.
    in_target: bool = False
    # It skips its forward pass while no draft token is wanted, and does a KV catch-up later.
    can_skip_forward: bool = False
    # The settings that `bench` and `check` try it with.
    suggested: Mapping[str, Any] = field(default_factory=dict)
    # The keys that turn a target's config into that of a tiny head with random weights.
    tiny_head_config: Mapping[str, Any] = field(default_factory=dict)

    @property
    def has_weights(self) -> bool:
        return "model" in self.keys

    @property
    def has_own_checkpoint(self) -> bool:
        return self.has_weights and not self.in_target

    @property
    def needs_forward_for_kv_cache(self) -> bool:
        """Whether the drafter needs a forward pass to keep its KV cache up to date.

        Such a drafter makes its first draft step even when no draft token is wanted. A block head
        fills its cache without a forward pass, and an MLP has no cache.
        """
        return self.has_weights and not self.stages

    @property
    def drafts_for_a_guest(self) -> bool:
        """Whether a guest offers our proposer for drafters that the platform's own cannot serve.

        A block head is never offered, because it needs our attention back end.
        """
        return self.has_own_checkpoint and not self.one_pass


_TINY_BLOCK_HEAD = {
    "num_hidden_layers": 1,
    "block_size": 8,
    "mask_token_id": 1,
    "target_layer_ids": [0, 1],
}
_DFLASH2 = Variant(
    "DFlash2",
    "methods.block.proposer.DFlash2Proposer",
    tiny_head_config={
        "architectures": [DFLASH2],
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "selector_rank": 32,
        "selector_top_k": 16,
    },
)


class Method(StrEnum):
    """Our methods. A member equals the name that users give, and carries the method's record."""

    record: Record

    def __new__(cls, name: str, record: Record | None = None) -> "Method":
        member: Any = str.__new__(cls, name)
        member._value_ = name
        member.record = record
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
        head_mark="draft_vocab_size",  # Its authors label their heads as plain Llama.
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
        keys=(*DRAFTER_KEYS, "index_share_for_mtp_iteration"),
        in_target=True,
    )  # fmt: skip
    DFLASH = "dflash", Record(
        "methods.block.proposer.DFlashProposer",
        "dflash.config.DFlashSpeculatorConfig",
        needs_length=False,
        heads=("DFlashDraftModel", DFLASH2),
        variants={DFLASH2: _DFLASH2},
        stages=DRAFT_TOKENS_PER_BLOCK,
        one_pass=True,
        tiny_head_config=_TINY_BLOCK_HEAD | {"architectures": ["DFlashDraftModel"]},
    )  # fmt: skip
    DSPARK = "dspark", Record(
        "methods.block.proposer.DSparkProposer",
        "dspark.config.DSparkSpeculatorConfig",
        needs_length=False,
        heads=("Qwen3DSparkModel",),
        stages=DRAFT_TOKENS_PER_BLOCK,
        one_pass=True,
        tiny_head_config=(
            _TINY_BLOCK_HEAD | {"architectures": ["Qwen3DSparkModel"], "markov_rank": 32}
        ),
    )  # fmt: skip


# Each name that users may give -> its method.
METHODS = {name: method for method in Method for name in (method.value, *method.record.spellings)}
# A head's architecture -> its method.
HEADS = {architecture: method for method in Method for architecture in method.record.heads}
# A guest leaves vLLM's method names alone, so it registers our drafters with this prefix.
GUEST_PREFIX = "ascend_spec_"


def config_class_of(method: Method) -> str:
    """Returns the qualified name of the method's `SpeculatorConfig`."""
    return f"vllm_ascend_spec.speculation.methods.configs.{method.name}"


def method_of(speculative_config: "SpeculativeConfig") -> str:
    """Returns the name of the configured method, without a guest's prefix."""
    return (speculative_config.custom_method or speculative_config.method).removeprefix(
        GUEST_PREFIX
    )


def record_of(method: str | None) -> Record | None:
    """Returns the method's record, or None for a method that is not in this package."""
    return METHODS[method].record if method in METHODS else None
