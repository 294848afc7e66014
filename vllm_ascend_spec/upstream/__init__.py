"""Every patch of vLLM, for the places where its extension points are not enough.

Each function says what it does and why no hook will do, and tests/upstream fails when a reason
stops holding. vLLM is imported inside the functions, because some of them run while vLLM is still
choosing its platform. Where a patch is under `functools.cache`, that keeps a repeated call from
applying it twice.
"""

# ruff: noqa: F401
from vllm_ascend_spec.upstream.attributes import temporarily, temporarily_replaced
from vllm_ascend_spec.upstream.config import (
    edit_hf_overrides,
    read_flag_with,
    replace_builtin_method,
    wrap_decode_query_lens,
    wrap_engine_args,
)
from vllm_ascend_spec.upstream.drafter_loading import around_drafter_loading
from vllm_ascend_spec.upstream.drafting import (
    limit_draft_steps,
    reporting_suffix_matches,
    scanning_only,
)
from vllm_ascend_spec.upstream.dry_run import away_from_the_job
from vllm_ascend_spec.upstream.executor import (
    after_the_workers_warm_up,
    before_the_scheduler_is_built,
)
from vllm_ascend_spec.upstream.hidden_states import read_hidden_states_with
from vllm_ascend_spec.upstream.kernels import (
    allow_lookup_speculators_without_triton,
    around_interpreted_launches,
    complete_triton_ascend,
    import_linear_attention_without_devices,
    replace_block_tables,
    uncompile_embedding_mask,
)
from vllm_ascend_spec.upstream.kv_transfer import (
    align_mooncake_regions,
    check_mooncake_peers,
    report_after_drafting,
)
from vllm_ascend_spec.upstream.latent_attention import give_mla_graphs_their_own_rows
from vllm_ascend_spec.upstream.layers import indexers_built_as, replace_unquantized_methods
from vllm_ascend_spec.upstream.predictions import (
    after_processing_inputs,
    receive_prediction_counts,
    with_prediction_counts,
)
from vllm_ascend_spec.upstream.process import (
    end_engine_quietly,
    report_uncaught_errors,
    watch_logged_failures,
)
from vllm_ascend_spec.upstream.ranks import added_to_dp_exchange
from vllm_ascend_spec.upstream.reloading import after_collective_rpc, settle_reloaded_layer
from vllm_ascend_spec.upstream.routes import (
    accept_predictions,
    read_predictions,
    report_predictions,
)
from vllm_ascend_spec.upstream.scheduler import choose_scheduler_late
from vllm_ascend_spec.upstream.serving import (
    add_engine_method,
    check_media,
    check_sampling_params,
    check_sleep,
    check_streamed_input,
    end_open_requests_at_shutdown,
    exit_with_the_engine,
)
from vllm_ascend_spec.upstream.stats import attach_report, detach_report
from vllm_ascend_spec.upstream.version import VLLM_VERSIONS, vllm_version_problem
from vllm_ascend_spec.upstream.warm_up import as_in_warm_up, warm_up_blocks
from vllm_ascend_spec.upstream.worker import (
    add_worker_extension,
    around_weight_loading,
    as_current_stream,
    choose_graph_shapes,
    copy_instead_of_mapping_host_memory,
    decorate,
    make_speculator_a_lone_rank,
    redirect_torch,
    replace_graph_capture,
    replace_layer_class,
    tensor_parallel_group,
    upload_to_one_buffer,
)
