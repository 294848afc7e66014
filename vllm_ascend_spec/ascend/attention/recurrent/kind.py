"""What a model with a recurrent state changes at start-up, and what it cannot be served with."""

from typing import Any

from vllm.exceptions import VLLMValidationError

from vllm_ascend_spec.ascend import runtime
from vllm_ascend_spec.ascend.attention.recurrent.sizes import StateSizes
from vllm_ascend_spec.ascend.families import is_recurrent
from vllm_ascend_spec.ascend.limits import STATE_KEY_SIZES, STATE_STRIP
from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.speculation.catalog import Method
from vllm_ascend_spec.speculation.config import PLAIN_SCHEDULER, control_of

_MAX_REQUESTS = 256  # by default
_STATE_TYPES = ("auto", "float32")


def drop_image_positions(model: Any) -> None:
    """For text, the three parts of an M-RoPE position are equal, so it is plain RoPE."""
    for key in ("mrope_section", "mrope_interleaved"):
        model.hf_text_config.rope_parameters.pop(key, None)


def refuse_as_draft_model(settings: dict[str, Any], config: Any) -> None:
    if is_recurrent(config) and settings.get("method") != Method.MTP:
        raise ValueError(
            f"{settings['model']} has recurrent layers, and cannot be a draft model: its state "
            'would have to go back over several passes. Use method "mtp" or "suffix".'
        )


def check_model(model: Any) -> None:
    config = model.hf_text_config
    keys, values = config.linear_key_head_dim, config.linear_value_head_dim
    if keys not in STATE_KEY_SIZES or values % STATE_STRIP:
        raise ValueError(
            f"{model.model} has recurrent heads of {keys} by {values}, but our kernels take keys "
            f"of {', '.join(map(str, STATE_KEY_SIZES))} and values in multiples of {STATE_STRIP}."
        )
    if (gate := getattr(config, "output_gate_type", "silu")) not in ("silu", "swish"):
        raise ValueError(f"{model.model} has output_gate_type {gate!r}. Only SiLU is served.")


def settle(args: Any, target: Any, parallel: Any, spec: Any) -> None:
    """Before vLLM gives --max-num-seqs its own default."""
    for flag in ("mamba_cache_dtype", "mamba_ssm_cache_dtype"):
        if (asked := getattr(args, flag)) not in _STATE_TYPES:
            raise ValueError(
                f"--{flag.replace('_', '-')} is {asked}, but vllm-ascend-spec keeps a recurrent "
                "state in float32, once for each request. Drop the flag."
            )
    config, ranks = target.hf_text_config, parallel.tensor_parallel_size
    if config.linear_num_key_heads % ranks:
        raise ValueError(
            f"{target.model} has {config.linear_num_key_heads} recurrent heads of keys, which do "
            f"not split in {ranks}. Choose a --tensor-parallel-size that divides them."
        )
    sizes = StateSizes.of(config, ranks, spec.num_speculative_tokens if spec else 0)
    layers = -(-config.layer_types.count("linear_attention") // parallel.pipeline_parallel_size)
    each = layers * sizes.bytes(target.dtype.itemsize)
    fit = max(1, runtime.current().default_state_bytes // (each * (1 + args.enable_prefix_caching)))
    if args.max_num_seqs is None and fit < _MAX_REQUESTS:
        args.max_num_seqs = fit
        logger.warning("--max-num-seqs is %d, so that the recurrent states fit. Raise it.", fit)
    kept = ", and so does each prefix that is cached" if args.enable_prefix_caching else ""
    logger.info("A request's recurrent state takes %.1f MiB on each device%s.", each / 2**20, kept)


def settle_prefix_caching(config: Any) -> None:
    """Our scheduler ends a chunk where a state is to be kept."""
    cache, scheduler = config.cache_config, config.scheduler_config
    if not cache.enable_prefix_caching:
        return
    is_ours = scheduler.scheduler_cls in (None, PLAIN_SCHEDULER) or control_of(config)
    if is_ours and scheduler.enable_chunked_prefill:
        scheduler.scheduler_cls = scheduler.scheduler_cls or PLAIN_SCHEDULER
        return
    cache.enable_prefix_caching = False
    logger.warning(
        "Prefix caching is off: with %s, the recurrent state of a prefix cannot be kept. "
        "Drop the flag to have it.",
        "--no-enable-chunked-prefill" if is_ours else "--scheduler-cls",
    )


def refuse_streamed_input(model: Any) -> None:
    """The next input may go on from a token that a step in flight has taken the state past."""
    if is_recurrent(model):
        raise VLLMValidationError(
            "A model with recurrent layers cannot take streamed input. Send each turn as a request."
        )


def refuse_media(model: Any) -> None:
    if is_recurrent(model):
        raise VLLMValidationError(
            "vllm-ascend-spec serves this model for text alone. Send no image, video or audio.",
            parameter="messages",
        )
