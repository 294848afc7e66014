"""The families of models that our own device serves, with one record for each."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from transformers import PretrainedConfig
    from vllm.config import ModelConfig


@dataclass(frozen=True)
class Family:
    name: str
    # The class to register in place of vLLM's default. That default may be transformers' code,
    # which bypasses the fused rotary embedding and the fused residual add.
    model_class: str | None = None
    # The class of transformers that computes the model, if none has the architecture's name.
    computed_as: str | None = None

    # These describe a layer as vLLM builds it. checkpoint/targets.py checks a checkpoint by them.
    qkv_bias: bool = False  # The q, k and v projections have a bias, whatever the config says.
    attention_bias: str = "qkv"  # These projections get a bias if the config's key is true.
    mlp_bias: bool = False  # The class obeys the config's key of this name.
    # With None, queries and keys are still normalized by head if the config sets `use_qk_norm`.
    qk_norm: Literal["by head", "whole", None] = None
    router_bias: str | None = None  # The name of the bias within the mixture of experts.
    gated_queries: bool = False  # The query projection also makes a gate for attention's output.

    attention: Literal["paged", "recurrent", "latent"] = "paged"  # A kind in attention/table.py.
    needs: str | None = None  # An optional package that vLLM imports for this family.
    tiny_config: Mapping[str, Any] = field(default_factory=dict)  # For the model of `check`.

    @property
    def recurrent(self) -> bool:
        return self.attention == "recurrent"

    @property
    def latent(self) -> bool:
        return self.attention == "latent"

    @property
    def unmet_need(self) -> str | None:
        """The error message if the package in `needs` is missing, or else None."""
        if self.needs is None or find_spec(self.needs):
            return None
        return (
            f"vLLM's code for {self.name} imports {self.needs}, which is not installed. "
            "Install the build that fits your torch (docs/install.md)."
        )


def _experts(key: str, **others: Any) -> dict[str, Any]:
    """Returns the tiny config of a mixture of experts. `key` names its number of experts.

    Each token takes all the experts. Otherwise 16-bit rounding would change the choice of experts,
    and with it the logits.
    """
    return {key: 4, "num_experts_per_tok": 4, **others}


def _recurrent(
    name: str, model_class: str, computed_as: str, needs: str | None, **tiny_config: Any
) -> Family:
    tiny_config |= {"layer_types": ["linear_attention", "full_attention"]}
    tiny_config |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    model_class = f"vllm_ascend_spec.ascend.models.{model_class}"
    own: dict[str, Any] = {"qk_norm": "by head", "gated_queries": True, "attention": "recurrent"}
    own["attention_bias"] = ""
    return Family(name, model_class, computed_as, **own, needs=needs, tiny_config=tiny_config)


def _latent(name: str, model_class: str = "Latent", **fields: Any) -> Family:
    tiny_config = _experts("n_routed_experts", moe_intermediate_size=128, n_group=1, topk_group=1)
    tiny_config |= {"num_key_value_heads": 2, "q_lora_rank": 128, "first_k_dense_replace": 1}
    tiny_config |= {"head_dim": 64, "pad_token_id": None}
    return Family(
        name,
        f"vllm_ascend_spec.ascend.models.latent:{model_class}",
        router_bias="gate.e_score_correction_bias",
        attention="latent",
        tiny_config=tiny_config,
        **fields,
    )


_AS_LLAMA: dict[str, Any] = {"attention_bias": "qkvo", "mlp_bias": True}
_WITH_SHARED_EXPERT = _experts(
    "num_experts", moe_intermediate_size=128, shared_expert_intermediate_size=128
)
_QWEN3_5 = _recurrent("Qwen3.5", "recurrent.qwen3_5:Qwen3_5", "Qwen3_5ForCausalLM", "torchvision")
_QWEN3_5_MOE = _recurrent(
    "Qwen3.5-MoE",
    "recurrent.qwen3_5:Qwen3_5Moe",
    "Qwen3_5MoeForCausalLM",
    "torchvision",
    **_WITH_SHARED_EXPERT,
)

# The key is the architecture in config.json, which is also the name of transformers' class.
FAMILIES = {
    "LlamaForCausalLM": Family(
        "Llama", "vllm.model_executor.models.llama:LlamaForCausalLM", **_AS_LLAMA
    ),
    "MistralForCausalLM": Family("Mistral", **_AS_LLAMA),
    "Qwen2ForCausalLM": Family(
        "Qwen2", "vllm_ascend_spec.ascend.models.qwen2:Qwen2", qkv_bias=True, **_AS_LLAMA
    ),
    "Qwen3ForCausalLM": Family("Qwen3", qk_norm="by head"),
    "GraniteForCausalLM": Family("Granite", **_AS_LLAMA),
    "MiMoForCausalLM": Family("MiMo", computed_as="Qwen2ForCausalLM", qkv_bias=True),
    "Qwen3MoeForCausalLM": Family(
        "Qwen3-MoE",
        qk_norm="by head",
        tiny_config=_experts("num_experts", moe_intermediate_size=128),
    ),
    "Glm4MoeForCausalLM": Family(
        "GLM-4-MoE",
        router_bias="gate.e_score_correction_bias",
        tiny_config=_experts("n_routed_experts", moe_intermediate_size=128),
    ),
    "MixtralForCausalLM": Family(
        "Mixtral", attention_bias="", tiny_config=_experts("num_local_experts")
    ),
    "MiniMaxM2ForCausalLM": Family(
        "MiniMax-M2",
        "vllm_ascend_spec.ascend.models.minimax:MiniMaxM2",
        qk_norm="whole",
        router_bias="e_score_correction_bias",
        tiny_config=_experts("num_local_experts", bos_token_id=1, eos_token_id=2),
    ),
    "GraniteMoeForCausalLM": Family(
        "GraniteMoE", attention_bias="", tiny_config=_experts("num_local_experts")
    ),
    "Qwen3_5ForConditionalGeneration": _QWEN3_5,
    "Qwen3_5ForCausalLM": _QWEN3_5,
    "Qwen3_5MoeForConditionalGeneration": _QWEN3_5_MOE,
    "Qwen3_5MoeForCausalLM": _QWEN3_5_MOE,
    "Qwen3NextForCausalLM": _recurrent(
        "Qwen3-Next",
        "recurrent.qwen3_next:Qwen3Next",
        "Qwen3NextForCausalLM",
        None,
        **_WITH_SHARED_EXPERT,
    ),
    "DeepseekV3ForCausalLM": _latent("DeepSeek-V3"),  # R1 and Kimi-K2 have this architecture too.
    "DeepseekV32ForCausalLM": _latent("DeepSeek-V3.2"),
    "Glm4MoeLiteForCausalLM": _latent("GLM-4.7-Flash"),
    "GlmMoeDsaForCausalLM": _latent("GLM-5"),
    "KimiK25ForConditionalGeneration": _latent(
        "Kimi-K2.5", "KimiText", computed_as="DeepseekV3ForCausalLM"
    ),
}


def names_of(architectures: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(FAMILIES[each].name for each in architectures))


SERVED = f"these families: {names_of(FAMILIES)}"
# This advice ends the refusal of anything that vllm-ascend may serve.
GUEST_MODE = (
    "If vllm-ascend serves it, install that and leave it the device: we then speculate beside it, "
    "in guest mode (docs/guest.md)."
)


def family_of(model: "ModelConfig | PretrainedConfig") -> Family | None:
    """Returns the family of the model's first architecture, or None if we do not serve it."""
    return FAMILIES.get("".join((model.architectures or ())[:1]))


def is_recurrent(model: "ModelConfig | PretrainedConfig") -> bool:
    family = family_of(model)
    return family is not None and family.recurrent
