"""What is known of a changing draft length in each model, by architecture.

docs/guest-length.md says which of these were run, and which were only read.
"""

from vllm.config import ModelConfig

# These modules hold a platform's code for particular models, which often assumes that every
# request has the largest number of draft tokens.
_OWN_CODE = ("vllm.models.", "vllm_ascend.")
UNREAD_CODE = "the platform has code of its own for this model, which may assume one length"

# The rest of this file describes vllm-ascend.

# Their recurrent layers follow the gated delta rule, whose operators recurrent_probe.py tries.
GATED_DELTA_RULE = frozenset(
    {
        "Qwen3NextForCausalLM",
        "Qwen3_5ForCausalLM",
        "Qwen3_5ForConditionalGeneration",
        "Qwen3_5MoeForCausalLM",
        "Qwen3_5MoeForConditionalGeneration",
    }
)
# They have code of their own, which takes each request's rows from the step.
_FOLLOW_THE_STEP = GATED_DELTA_RULE | {
    "DeepseekV32ForCausalLM",
    "DeepseekV4ForCausalLM",
    "GlmMoeDsaForCausalLM",
}
# They take an input for sharded if it has fewer rows than the step. One token's shard has not.
MISREAD_A_LONE_TOKEN = frozenset({"Step3p5ForCausalLM", "Step3p7ForConditionalGeneration"})

_EVEN_BATCHES_ONLY = "this model's sparse attention gives every request as many rows as the first"
_REASONS = {
    "MiniMaxM3SparseForCausalLM": _EVEN_BATCHES_ONLY,
    "MiniMaxM3SparseForConditionalGeneration": _EVEN_BATCHES_ONLY,
    "Step5ForCausalLM": _EVEN_BATCHES_ONLY,
    "Step5ForConditionalGeneration": _EVEN_BATCHES_ONLY,
}


def is_recurrent(model: ModelConfig) -> bool:
    return model.is_hybrid or model.is_attention_free


def has_own_code(model: ModelConfig) -> bool:
    entry = model.registry.models.get(model.architecture)
    module = getattr(entry, "module_name", None) or getattr(entry, "model_cls", type).__module__
    return module.startswith(_OWN_CODE)


def hazard_on_vllm_ascend(model: ModelConfig) -> str | None:
    """Returns why vllm-ascend must run this model at one draft length, or None."""
    if model.architecture in _FOLLOW_THE_STEP:
        return None
    if is_recurrent(model):
        return "the model keeps a recurrent state of a kind that start-up cannot probe"
    return _REASONS.get(model.architecture, UNREAD_CODE if has_own_code(model) else None)
