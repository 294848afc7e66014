"""The configurations in which a guest cannot apply `draft_vocabulary`.

The setting is ours, so none of these refuses anything that worked without us.
"""

from collections.abc import Iterator

from vllm.config import SpeculativeConfig, VllmConfig

from vllm_ascend_spec.guest import hazards
from vllm_ascend_spec.speculation.catalog import DFLASH2, DRAFT_VOCABULARY, Method, method_of
from vllm_ascend_spec.speculation.config import spec_config
from vllm_ascend_spec.speculation.methods.block.candidates import list_problem
from vllm_ascend_spec.speculation.settings.refusal import Refusal, problems_in

# These speculators choose each draft token from the logits of an LM head, and nothing else.
_SPECULATORS = (
    "vllm.v1.worker.gpu.spec_decode.dflash.",
    "vllm.v1.worker.gpu.spec_decode.dspark.",
    "vllm.v1.worker.gpu.spec_decode.eagle.",
    "vllm.v1.worker.gpu.spec_decode.mtp.",
    "vllm.v1.worker.gpu.spec_decode.multi_module_mtp.",
    "vllm.v1.worker.gpu.spec_decode.standalone_ar.",
    "vllm_ascend_spec.speculation.methods.",
)
_REMOVE = f"Remove {DRAFT_VOCABULARY}."


def _samples_from_a_head(spec: SpeculativeConfig) -> bool:
    if spec.draft_model_config and spec.draft_model_config.architecture == DFLASH2:
        return True  # Its selector chooses among the best tokens of its LM head.
    return (spec.speculator_config.speculator_class or "").startswith(_SPECULATORS)


def _is_another_dspark(spec: SpeculativeConfig) -> bool:
    return (
        method_of(spec) == Method.DSPARK
        and spec.draft_model_config.architecture not in Method.DSPARK.record.heads
    )


def _keeps_more_candidates_than_listed(config: VllmConfig) -> bool:
    drafter = config.speculative_config.draft_model_config
    candidates = getattr(drafter and drafter.hf_config, "dspark_draft_topk", None) or 0
    return candidates > len(spec_config(config).draft_vocabulary or ())


def _too_few_for_dflash2(config: VllmConfig) -> str | None:
    return list_problem(config.speculative_config, spec_config(config).draft_vocabulary)


def _has_statically_quantized_head(config: VllmConfig) -> bool:
    """Tells whether ModelSlim has fixed the scale of the input of a head that the drafter uses."""
    description = getattr(config.quant_config, "quant_description", None) or {}
    return any(name.endswith("head.input_scale") for name in description)


_REFUSALS: list[Refusal[VllmConfig]] = [
    Refusal(
        lambda c: not hazards.has_known_worker(c) or hazards.reason_to_stand_aside(c),
        lambda c: (
            f"{DRAFT_VOCABULARY} needs this package's code in the workers, which is left out "
            f"because {hazards.reason_to_stand_aside(c) or 'their class is unknown to it'}."
        ),
        _REMOVE,
    ),
    Refusal(
        lambda c: not _samples_from_a_head(c.speculative_config),
        lambda c: (
            f"{DRAFT_VOCABULARY} cuts a drafter's LM head, but this drafter (method "
            f"{method_of(c.speculative_config)}) has none, or chooses its tokens in another way."
        ),
        _REMOVE,
    ),
    Refusal(
        lambda c: _is_another_dspark(c.speculative_config),
        lambda c: (
            f"{DRAFT_VOCABULARY} serves DSpark heads of Qwen3's layout, but "
            f"{c.speculative_config.draft_model_config.architecture} has sampling code of its own."
        ),
        _REMOVE,
    ),
    Refusal(
        _keeps_more_candidates_than_listed,
        f"dspark_draft_topk is larger than the number of tokens in {DRAFT_VOCABULARY}.",
        "Lower it, or list more tokens.",
    ),
    Refusal(_too_few_for_dflash2, lambda c: str(_too_few_for_dflash2(c)), "List more tokens."),
    Refusal(
        lambda c: c.speculative_config.draft_lm_head_quantization,
        f"{DRAFT_VOCABULARY} would replace the head of draft_lm_head_quantization with floats.",
        "Remove one of the two.",
    ),
    Refusal(
        _has_statically_quantized_head,
        f"{DRAFT_VOCABULARY} cannot read the rows of an LM head whose input has a fixed scale.",
        f"Remove {DRAFT_VOCABULARY}, or use a checkpoint whose head is in floats or W8A8_DYNAMIC.",
    ),
    Refusal(
        lambda c: c.model_config.enable_sleep_mode or c.weight_transfer_config,
        f"{DRAFT_VOCABULARY} copies rows of the LM head at start-up, and loading new weights, as "
        "after a sleep or a weight transfer, would not restore the copy.",
        f"Remove {DRAFT_VOCABULARY}, or --enable-sleep-mode and --weight-transfer-config.",
    ),
]


def vocabulary_problems(config: VllmConfig) -> Iterator[str]:
    """Yields the cause and the remedy of each obstacle to `draft_vocabulary`, if that is set."""
    if spec_config(config).draft_vocabulary:
        yield from problems_in(config, _REFUSALS)
