"""What each key of vllm-ascend's `--additional-config` means for a changing draft length.

A nested key has a dotted name. A key that is in neither table keeps the length fixed.
"""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from pydantic import TypeAdapter, ValidationError

_STATIC_KERNELS = "compiles kernels only for steps of the ceiling's length"
_SHARED_VOCABULARY = "has data-parallel ranks exchange rows in each draft step"
_LOSSY = "is lossy, so replies depend on the length"
_GRAPHS_ONLY = "stops the engine at a step without a graph, such as one with a per-request cap"

# A key -> why it fixes the length, in words that follow its name.
REASONS = {
    "ascend_compilation_config.enable_static_kernel": _STATIC_KERNELS,
    "ascend_compilation_config.enable_super_kernel": _STATIC_KERNELS,
    "enable_force_eplb": "routes a token by its row in the step, so replies depend on the length",
    "enable_kvpp": "fetches each layer's KV cache from another rank, which is untried",
    "expert_offload_config.enabled": "recognizes a step of verification by the ceiling's rows",
    "finegrained_tp_config.embedding_tensor_parallel_size": _SHARED_VOCABULARY,
    "finegrained_tp_config.gproj_tensor_parallel_size": _GRAPHS_ONLY,
    "finegrained_tp_config.mlp_tensor_parallel_size": _GRAPHS_ONLY,
    "finegrained_tp_config.oproj_tensor_parallel_size": _GRAPHS_ONLY,
    "finegrained_tp_config.qkv_iproj_tensor_parallel_size": (
        "has data-parallel ranks exchange rows in each layer, which is untried"
    ),
    "finegrained_tp_config.shared_expert_tensor_parallel_size": _GRAPHS_ONLY,
    "quantized_all_reduce_config.enable": (
        "quantizes a step by its size, so replies depend on the length"
    ),
    "rejection_sampler_config.enable_block_verify": _LOSSY,
    "rejection_sampler_config.enable_entropy_verify": _LOSSY,
    "sparse_kv_offload_config.enabled": "fetches the KV cache from the host, which is untried",
    "xlite_graph_config.enabled": "runs the model in a runtime of its own",
}

# Patterns for the keys that do not bear on a step's shape. REASONS takes precedence.
HARMLESS = (
    # The host, logs and profiles.
    "ascend_log_path",
    "ascend_warmup_config.*",
    "dump_config.*",
    "dump_config_path",
    "enable_cpu_binding",
    "kv_pool_range_debug",
    "msmonitor_use_daemon",
    "npu_op_timeout_seconds",
    "refresh",
    "rl_config.*",
    "runtime_config*",
    "runtime_dump_dir",
    "runtime_report_dir",
    "torch_npu_profiler_with_stack",
    # The choice of kernels and streams.
    "ascend_compilation_config.enable_npugraph_ex",
    "ascend_compilation_config.fuse_*",
    "ascend_fusion_config.*",
    "enable_mlapo",
    "mlapo_keep_prefill_weights",
    "multistream_dsv4_dsa_overlap",
    "multistream_overlap_shared_expert",
    "pa_shape_list",
    # The formats of weights and of the KV cache.
    "enable_kv_nz",
    "enable_sparse_li_c4",
    "enable_sparse_li_c8",
    "enable_sparse_sfa_c8",
    "enable_sparse_sfa_turboquant",
    "enable_transpose_kv_cache_by_block",
    "fp8_mode",
    "weight_nz_mode",
    # Where experts are and how tokens reach them. A shorter draft only sends fewer tokens.
    "combine_quant_mode",
    "enable_fused_mc2",
    "enable_prefill_mc2",
    "eplb_config.*",
    "mc2_comm_alg",
    "mega_moe_max_tokens",
    "megamoe_shared_expert_fusion",
    "mix_placement",
    # Sequence parallelism. The layers pad a step of any size themselves.
    "enable_flashcomm1",
    "enable_shared_expert_dp",
    # Ranks that split the output layer agree on their rows and draft steps, as for their experts.
    "finegrained_tp_config.lmhead_tensor_parallel_size",
    # Prefill and the admission of requests.
    "*enable_balance_scheduling",
    "gdn_internal_prefill_checkpoints",
    "gdn_prefill_backend",
    "kda_prefill_backend",
    # These name a scheduler, and it is by that name that we stack on it or stand aside.
    "*batch_job_sched_config.*",
    "*recompute_scheduler_enable",
    "*short_request_first_config.*",
    "scheduler_config.decoder_append_prefill_enable",
    "scheduler_config.dyntra_lb_config.*",
    # These act only beside a key, a model or a kind of parallelism that fixes the length itself.
    "enable_pcp_*",
    "expert_offload_config.*",
    "force_eplb_peak_to_mean",
    "multistream_engram_overlap",
    "quantized_all_reduce_config.*",
    "rejection_sampler_config.posterior_*",
    "sfa_dcp_force_tmajor_restore",
    "shared_engram.*",
    "sparse_kv_offload_config.*",
    "xlite_graph_config.*",
    # vllm-ascend works these out itself, and ignores what it is given.
    "enable_sp_by_pass",
    "kvpp_config.*",
    "num_head_replica",
    "pd_head_ratio",
    "pd_tp_ratio",
)

_SWITCH, _SIZE = TypeAdapter(bool), TypeAdapter(int)


def _is_on(name: str, value: Any) -> bool:
    """Reads a value as vllm-ascend does, which takes "false" for false and "1" for 1."""
    try:
        if name.endswith("_parallel_size"):
            return _SIZE.validate_python(value) > 1
        return _SWITCH.validate_python(value)
    except ValidationError:
        return bool(value)


def _in_use(options: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in options.items():
        if isinstance(value, Mapping):
            yield from _in_use(value, f"{prefix}{key}.")
        elif _is_on(key, value):
            yield prefix + key


def verifies_lossily(options: object) -> bool:
    """Tells whether this `--additional-config` has the rejection sampler accept wrong tokens."""
    return isinstance(options, Mapping) and any(
        REASONS.get(name) == _LOSSY for name in _in_use(options)
    )


def hazard(options: Mapping[str, Any]) -> str | None:
    """Returns why the length must stay fixed under this `--additional-config`, or None."""
    for name in _in_use(options):
        if name in REASONS:
            return f"{name} in --additional-config {REASONS[name]}"
        if not any(fnmatchcase(name, pattern) for pattern in HARMLESS):
            return f"a changing length is untried with {name} in --additional-config"
    return None
