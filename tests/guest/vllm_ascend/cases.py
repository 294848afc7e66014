"""Ways to start vllm-ascend, on checkpoints that are only a config.json."""

import json
from typing import get_args

from vllm.config.speculative import MTPModelTypes

from tests.support import file_connector

SIZES = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 1024,
    "dtype": "bfloat16",
}
BLOCK = {"block_size": 4, "mask_token_id": 1, "target_layer_ids": [0, 1]}
BLOCK |= {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 8, "selector_top_k": 4}
BLOCK |= {"transition_top_k": 4, "lilicorr_candidate_topk": 4}
HEAD = {"num_hidden_layers": 1, "dflash_config": BLOCK, "draft_vocab_size": 512}
EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 2, "num_nextn_predict_layers": 1}
GEMMA_LAYERS = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
GEMMA_HEAD = {"text_config": SIZES | GEMMA_LAYERS | {"num_kv_shared_layers": 4}}
DFLY = {"dfly_num_hidden_layers": 1, "dfly_block_size": 4, "dfly_mask_token_id": 1}
DFLY |= {"dfly_target_index_layer": 1, "dfly_target_kv_layers": [1]}
CHECKPOINTS = {
    "dense": ("qwen3", "Qwen3ForCausalLM", {}),
    "short": ("qwen3", "Qwen3ForCausalLM", {"max_position_embeddings": 512}),
    "experts": ("glm4_moe", "Glm4MoeForCausalLM", EXPERTS),
    "three-modules": ("glm4_moe", "Glm4MoeForCausalLM", EXPERTS | {"num_nextn_predict_layers": 3}),
    "mimo": ("qwen2", "MiMoForCausalLM", {"num_nextn_predict_layers": 1}),
    "latent": ("deepseek_v3", "DeepseekV3ForCausalLM", EXPERTS),
    "recurrent": ("qwen3_next", "Qwen3NextForCausalLM", {"num_nextn_predict_layers": 1}),
    "gemma": ("gemma4_text", "Gemma4ForCausalLM", {}),
    "gemma-head": ("gemma4_assistant", "Gemma4AssistantForCausalLM", GEMMA_HEAD),
    "hunyuan": ("hy_v4_flash", "HYV4FlashForCausalLM", DFLY),
    "eagle": ("llama", "LlamaForCausalLM", {"num_hidden_layers": 1}),
    "eagle3": ("llama", "LlamaForCausalLMEagle3", {"num_hidden_layers": 1, "draft_vocab_size": 99}),
    "block": ("qwen3", "DFlashDraftModel", HEAD),
    "block2": ("qwen3", "DFlash2DraftModel", HEAD),
    "spine": ("qwen3", "DSpineDraftModel", HEAD),
    "lili": ("qwen3", "LiLiCorrDraftModel", HEAD),
    "spark": ("qwen3", "Qwen3DSparkModel", HEAD | BLOCK | {"markov_rank": 8}),
    "mlp": ("mlp_speculator", "MLPSpeculatorPreTrainedModel", {"emb_dim": 256, "n_predict": 3}),
}
HIDDEN_STATES = {"hf_config": {"eagle_aux_hidden_state_layer_ids": [1]}}


def case(target, method=None, drafter=None, spec=(), **engine):
    spec = {"method": method, "model": drafter, "num_speculative_tokens": 3} | dict(spec)
    spec = {key: value for key, value in spec.items() if value is not None}
    return {"model": target, "speculative_config": spec, "max_num_seqs": 48} | engine


def with_options(**options):
    return case("dense", "suffix", additional_config=options, depth="settings")


def by_variables(**variables):
    env = {f"OPTION_SPECULATIVE_{name}": value for name, value in variables.items()}
    return {"model": "dense", "env": env, "depth": "settings"}


SCHEDULE = {"num_speculative_tokens_per_batch_size": [[1, 8, 5], [9, 48, 2]]}
MAY_FAIL = {"data_parallel_size": 2, "data_parallel_rank": 0, "enable_fault_tolerance": True}
TUNED = {
    "ngram": case("dense", "ngram", depth="steps"),
    "ngram_gpu": case("dense", "ngram_gpu"),
    "model ngram": case("dense", drafter="[ngram]"),
    "suffix": case("dense", "suffix", spec={"num_speculative_tokens": 15}),
    "draft_model": case("dense", "draft_model", "dense"),
    "a short drafter": case("dense", "draft_model", "short"),
    "eagle": case("dense", "eagle", "eagle", async_scheduling=False, depth="steps"),
    "eagle3": case("dense", "eagle3", "eagle3", {"num_speculative_tokens": 7}, max_num_seqs=256),
    "eagle3, found": case("dense", drafter="eagle3"),
    **{name: case("experts", name) for name in get_args(MTPModelTypes)},
    "mtp, eager drafter": case("experts", "mtp", spec={"enforce_eager": True}, depth="steps"),
    "mtp, three modules": case("three-modules", "mtp"),
    "mtp, a short context": case("experts", "mtp", "experts", {"max_model_len": 512}),
    "mtp, found": case("experts", drafter="experts"),
    "mtp, mimo": case("mimo", "mtp"),
    "mtp, gemma": case("gemma", "mtp", "gemma-head"),
    "dflash": case("dense", "dflash", "block"),
    "dflash, found": case("dense", drafter="block"),
    "dflash2": case("dense", "dflash", "block2"),
    "dspine": case("dense", "dflash", "spine"),
    "lilicorr": case("dense", "dflash", "lili", {"enforce_eager": True}),
    "dspark": case("dense", "dspark", "spark", {"num_speculative_tokens": 4}),
    "one request": case("dense", "eagle3", "eagle3", max_num_seqs=1),
    "a schedule": case("dense", "eagle3", "eagle3", SCHEDULE | {"num_speculative_tokens": 5}),
    "sizes in tokens": case(
        "experts",
        "mtp",
        compilation_config={
            "cudagraph_capture_sizes": [4, 16, 64],
            "cudagraph_mode": "FULL_DECODE_ONLY",
        },
    ),
    "a key with no effect": case("dense", "ngram", spec={"enforce_eager": True}),
    "harmless options": case("dense", "ngram", additional_config={"weight_nz_mode": 2}),
    "latent attention": case("latent", "deepseek_mtp"),
    "balance": case(
        "dense",
        "eagle",
        "eagle",
        additional_config={"scheduler_config": {"enable_balance_scheduling": True}},
        depth="steps",
    ),
}
ENTROPY = {"rejection_sampler_config": {"enable_entropy_verify": True}}
# Name -> the case, and words of the reason.
FIXED = {
    "lossy": (case("latent", "deepseek_mtp", additional_config=ENTROPY, depth="steps"), "lossy"),
    "replayed states": (
        case("recurrent", "qwen3_next_mtp", use_replayssm=True, depth="settings"),
        "replayssm",
    ),
    "ranks that may fail": (
        case("experts", "mtp", depth="settings", enable_expert_parallel=True, **MAY_FAIL),
        "join or fail",
    ),
    "context parallelism": (
        case(
            "latent",
            "mtp",
            tensor_parallel_size=2,
            decode_context_parallel_size=2,
            depth="settings",
        ),
        "context",
    ),
    "pipeline": (case("dense", "ngram", pipeline_parallel_size=2, depth="settings"), "pipeline"),
    "dfly": (case("hunyuan", "dfly"), "code of its own"),
    "static kernels": (
        with_options(ascend_compilation_config={"enable_static_kernel": True}),
        "enable_static_kernel",
    ),
}
ON = {"enabled": True}
DECODE_NODE = {"kv_transfer_config": file_connector.node("kv_consumer", ".")}
RECOMPUTE = {"recompute_scheduler_enable": True}


def with_scheduler(options, **engine):
    options = {"additional_config": {"scheduler_config": options}}
    return case("dense", "suffix", depth="steps", **options, **engine)


# vllm-ascend names a scheduler of its own for these.
STACKED = {
    "short requests first": with_scheduler({"short_request_first_config": ON}),
    "batch jobs": with_scheduler({"batch_job_sched_config": ON}),
    "recompute": with_scheduler(RECOMPUTE, **DECODE_NODE),
    "recompute, synchronous": with_scheduler(RECOMPUTE, async_scheduling=False, **DECODE_NODE),
    "append-prefill": with_scheduler({"decoder_append_prefill_enable": True}, **DECODE_NODE),
    "DyntraLB": with_scheduler({"dyntra_lb_config": ON}, data_parallel_size=2, **DECODE_NODE),
}
ASIDE = {
    "the user's scheduler": (
        case("dense", "suffix", scheduler_cls="vllm.v1.core.sched.async_scheduler.AsyncScheduler"),
        "AsyncScheduler",
    ),
    "hidden states": (
        case(
            "dense",
            "extract_hidden_states",
            spec={"num_speculative_tokens": 1, "draft_model_config": HIDDEN_STATES},
        ),
        "verifies no drafts",
    ),
}
# vllm-ascend alone refuses these, or does not speculate.
OURS = {
    "fixed length": case("experts", "mtp", spec={"adaptive_length": False}, depth="steps"),
    "mlp": case("dense", drafter="mlp"),
    "variables": by_variables(CONFIG='{"method": "Suffix"}', LENGTH="4"),
    "a stray variable": by_variables(LENGHT="1"),
    "a length alone": by_variables(LENGTH="4"),
}
ALL = TUNED | STACKED | {name: each for name, (each, _) in (FIXED | ASIDE).items()} | OURS


def write_checkpoints(folder):
    for name, (model_type, architecture, own) in CHECKPOINTS.items():
        config = {"model_type": model_type, "architectures": [architecture]} | SIZES | own
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(config))
