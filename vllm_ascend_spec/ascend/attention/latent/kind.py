"""What a model with latent attention changes at start-up, and what it cannot be served with."""

from typing import TYPE_CHECKING

import torch
from vllm.config import ModelConfig, ParallelConfig, SpeculativeConfig
from vllm.config.cache import register_kv_cache_dtype
from vllm.distributed.utils import get_pp_indices

from vllm_ascend_spec.ascend import limits
from vllm_ascend_spec.ascend.attention.kind import AttentionKind, refuse_media
from vllm_ascend_spec.ascend.attention.latent.sharing import is_sparse, sharing_layers
from vllm_ascend_spec.ascend.families import GUEST_MODE
from vllm_ascend_spec.speculation.catalog import Method

if TYPE_CHECKING:
    from vllm.engine.arg_utils import EngineArgs
    from vllm.v1.kv_cache_interface import KVQuantMode

INT8 = "int8"  # the value of --kv-cache-dtype, and of the attention setting indexer_kv_dtype
_HEAD_SIZES = range(16, 2**16, 16)
# A key of config.json -> the values that Ascend's operators take.
_SIZES = {
    "kv_lora_rank": range(limits.LATENT_SIZE, limits.LATENT_SIZE + 1),
    "qk_rope_head_dim": range(limits.LATENT_ROPE_SIZE, limits.LATENT_ROPE_SIZE + 1),
    "qk_nope_head_dim": _HEAD_SIZES,
    "v_head_dim": _HEAD_SIZES,
}
_INDEXER_SIZES = {
    "index_head_dim": range(limits.INDEX_HEAD_SIZE, limits.INDEX_HEAD_SIZE + 1),
    "index_n_heads": range(1, limits.MAX_INDEX_HEADS + 1),
    "index_topk": range(1, limits.MAX_SELECTED_KEYS + 1),
}


class _Int8Cache:
    """Describes the dtype to vLLM. The layers themselves quantize, and size their caches."""

    name = INT8

    def torch_dtype(self) -> torch.dtype:
        return torch.int8

    def quant_mode(self) -> "KVQuantMode":
        from vllm.v1.kv_cache_interface import KVQuantMode

        return KVQuantMode.CUSTOM


def register_int8_cache() -> None:
    register_kv_cache_dtype(INT8)(_Int8Cache)


def _in_words(sizes: range) -> str:
    if len(sizes) == 1:
        return f"only {sizes.start}"
    return f"multiples of {sizes.step}" if sizes.step > 1 else f"1 to {sizes[-1]:,}"


class LatentAttention(AttentionKind):
    def check_model(self, model: ModelConfig) -> None:
        config = model.hf_text_config
        for key, sizes in (_SIZES | (_INDEXER_SIZES if is_sparse(config) else {})).items():
            if (size := getattr(config, key, None)) not in sizes:
                raise ValueError(
                    f"{model.model} has {key} {size}, but Ascend's latent attention takes "
                    f"{_in_words(sizes)}. {GUEST_MODE}"
                )
        if not model.use_mla:
            raise ValueError(
                f"vllm-ascend-spec serves {model.model} only with causal latent attention. Unset "
                "VLLM_MLA_DISABLE, and do not set is_causal to false."
            )
        others = {
            "rope_interleave false": not getattr(config, "rope_interleave", True),
            "llama_4_scaling": getattr(config, "llama_4_scaling", None),
            "an indexer but no q_lora_rank": is_sparse(config) and not config.q_lora_rank,
        }
        for other in filter(others.get, others):
            raise ValueError(f"{model.model} has {other}, which is not served. {GUEST_MODE}")
        sharing_layers(config)

    def adapt_model_config(self, model: ModelConfig) -> None:
        """Sets the keys that vLLM's class reads, but that transformers assumes or derives."""
        config = model.hf_text_config
        defaults: dict[str, object] = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
        if kinds := getattr(config, "mlp_layer_types", None):
            defaults["first_k_dense_replace"] = kinds.count("dense")
        if type(config).model_type == "glm_moe_dsa":  # An MTP layer's own type is DeepSeek's.
            defaults["indexer_rope_interleave"] = True
        config.update({key: value for key, value in defaults.items() if not hasattr(config, key)})
        config.moe_router_dtype = "float32"
        if shared := sharing_layers(config):
            layers = range(config.num_hidden_layers)
            config.index_topk_pattern = "".join("S" if n in shared else "F" for n in layers)

    def resolve_args(
        self,
        args: "EngineArgs",
        target: ModelConfig,
        parallel: ParallelConfig,
        spec: SpeculativeConfig | None,
    ) -> None:
        config = target.hf_text_config
        heads, most = config.num_attention_heads, limits.LATENT_HEADS[-1]
        if heads > most * parallel.tensor_parallel_size:
            raise ValueError(
                f"{target.model} has {heads} heads, but Ascend's latent attention takes {most} on "
                "one rank. Raise --tensor-parallel-size."
            )
        stages, shared = parallel.pipeline_parallel_size, sharing_layers(config)
        for stage in range(1, stages):
            if (first := get_pp_indices(config.num_hidden_layers, stage, stages)[0]) in shared:
                own = [n for n in range(config.num_hidden_layers) if n not in shared]
                raise ValueError(
                    f"A pipeline stage would start at layer {first}, which shares the indexer of "
                    "an earlier stage. Set VLLM_PP_LAYER_PARTITION so that each stage starts at "
                    f"one of the layers {', '.join(map(str, own))}."
                )
        if spec is not None and spec.method != Method.MTP and args.kv_cache_dtype == INT8:
            spec.kv_cache_dtype = "auto"  # Ordinary attention has no int8 cache.

    def check_media(self) -> None:
        refuse_media()
