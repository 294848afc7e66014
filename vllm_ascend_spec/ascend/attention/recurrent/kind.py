"""What a model with a recurrent state changes at start-up, and what it cannot be served with."""

from typing import TYPE_CHECKING

from vllm.config import ModelConfig, ParallelConfig, SpeculativeConfig, VllmConfig
from vllm.exceptions import VLLMValidationError

from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.attention.kind import AttentionKind, refuse_media
from vllm_ascend_spec.ascend.attention.recurrent.sizes import StateSizes, num_cached_states
from vllm_ascend_spec.ascend.limits import STATE_KEY_SIZES, STATE_STRIP
from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.speculation.scheduler.names import is_foreign_scheduler, scheduler_name

if TYPE_CHECKING:
    from vllm.engine.arg_utils import EngineArgs

_SCHEDULERS = "vllm_ascend_spec.ascend.attention.recurrent.scheduler"
_DEFAULT_MAX_NUM_SEQS = 256
_STATE_TYPES = ("auto", "float32")


class RecurrentAttention(AttentionKind):
    def check_model(self, model: ModelConfig) -> None:
        config = model.hf_text_config
        keys, values = config.linear_key_head_dim, config.linear_value_head_dim
        if keys not in STATE_KEY_SIZES or values % STATE_STRIP:
            raise ValueError(
                f"{model.model} has recurrent heads of {keys} by {values}, but our kernels take "
                f"keys of {', '.join(map(str, STATE_KEY_SIZES))} and values in multiples of "
                f"{STATE_STRIP}."
            )
        if (gate := getattr(config, "output_gate_type", "silu")) not in ("silu", "swish"):
            raise ValueError(f"{model.model} has output_gate_type {gate!r}. Only SiLU is served.")

    def check_as_draft_model(self, name: str) -> None:
        raise ValueError(
            f"{name} has recurrent layers, and cannot be a draft model: its state "
            'would have to go back over several passes. Use method "mtp" or "suffix".'
        )

    def adapt_model_config(self, model: ModelConfig) -> None:
        # For text, the three parts of an M-RoPE position are equal, so it is plain RoPE.
        for key in ("mrope_section", "mrope_interleaved"):
            model.hf_text_config.rope_parameters.pop(key, None)

    def resolve_args(
        self,
        args: "EngineArgs",
        target: ModelConfig,
        parallel: ParallelConfig,
        spec: SpeculativeConfig | None,
    ) -> None:
        """Lowers the default of --max-num-seqs until the requests' states fit in memory."""
        for flag in ("mamba_cache_dtype", "mamba_ssm_cache_dtype"):
            if (asked := getattr(args, flag)) not in _STATE_TYPES:
                raise ValueError(
                    f"--{flag.replace('_', '-')} is {asked}, but vllm-ascend-spec keeps a "
                    "recurrent state in float32, once for each request. Drop the flag."
                )
        config, ranks = target.hf_text_config, parallel.tensor_parallel_size
        if config.linear_num_key_heads % ranks:
            raise ValueError(
                f"{target.model} has {config.linear_num_key_heads} recurrent heads of keys, which "
                f"do not split in {ranks}. Choose a --tensor-parallel-size that divides them."
            )
        sizes = StateSizes.of(config, ranks, spec.num_speculative_tokens if spec else 0)
        layers = -(-config.layer_types.count("linear_attention") // parallel.pipeline_parallel_size)
        state_bytes = layers * sizes.bytes(target.dtype.itemsize)
        # Prefix caching keeps as many states again as there are requests.
        request_bytes = state_bytes * (1 + args.enable_prefix_caching)
        fit = max(1, runtime.current().default_state_bytes // request_bytes)
        if args.max_num_seqs is None and fit < _DEFAULT_MAX_NUM_SEQS:
            args.max_num_seqs = fit
            logger.warning("--max-num-seqs is %d, so that the recurrent states fit. Raise it.", fit)
        logger.info(
            "A request's recurrent state takes %.1f MiB on each device%s.",
            state_bytes / 2**20,
            ", and so does each prefix that is cached" if args.enable_prefix_caching else "",
        )

    def apply_defaults(self, config: VllmConfig) -> None:
        """Prefix caching needs our scheduler, which ends a chunk where a state is to be kept."""
        cache, scheduler = config.cache_config, config.scheduler_config
        if not cache.enable_prefix_caching:
            return
        is_foreign = is_foreign_scheduler(scheduler.scheduler_cls)
        if is_foreign or not scheduler.enable_chunked_prefill:
            cache.enable_prefix_caching = False
            logger.warning(
                "Prefix caching is off: with %s, the recurrent state of a prefix cannot be kept. "
                "Drop the flag to have it.",
                "--scheduler-cls" if is_foreign else "--no-enable-chunked-prefill",
            )
        elif scheduler.scheduler_cls is None:
            scheduler.scheduler_cls = scheduler_name(config, _SCHEDULERS, "StateKeeper")

    def speculation_scheduler(self, config: VllmConfig) -> str | None:
        if not num_cached_states(config):
            return None
        return scheduler_name(config, _SCHEDULERS, "SpeculatingStateKeeper")

    def check_streamed_input(self) -> None:
        # The next input may go on from a token that a step in flight has taken the state past.
        raise VLLMValidationError(
            "A model with recurrent layers cannot take streamed input. Send each turn as a request."
        )

    def check_media(self) -> None:
        refuse_media()
