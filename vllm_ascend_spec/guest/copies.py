"""Decides from the configuration whether a guest can copy draft tokens, and how many.

Copies come from a request's prediction, a lookup beside the drafter, or the operator's corpus.
"""

from dataclasses import replace
from typing import Literal, NoReturn

from vllm.config import VllmConfig
from vllm.config.compilation import decode_cudagraph_capture_max_tokens

from vllm_ascend_spec.guest import hazards, models, options
from vllm_ascend_spec.speculation.catalog import CORPUS, LOSSLESS_RULES, WITH_LOOKUP
from vllm_ascend_spec.speculation.config import LengthControl, reason_for_no_drafter, spec_config
from vllm_ascend_spec.speculation.frontend.predictions import WHY_UNUSED
from vllm_ascend_spec.speculation.scheduler.agreement import ranks_share_experts
from vllm_ascend_spec.upstream import releases

# These are keys of WHY_UNUSED.
Obstacle = Literal["guest", "lossy_verification", "self_drafting", "watermark"]

_MAX_ROWS_PER_REQUEST = 16  # vllm-ascend's attention back ends take no more in a decode step.
# These have code of their own on vllm-ascend, which keeps nothing for a draft but its KV cache.
_SPARSE_MODELS = ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM")


def obstacle(config: VllmConfig) -> Obstacle | None:
    """Returns why no draft token may be copied, or None if any may."""
    spec = config.speculative_config
    if not hazards.has_known_worker(config):
        return "guest"
    if spec is None:
        return None
    if spec_config(config).length_control is None:  # Only our scheduler can read their counts.
        return "guest"
    if spec.method in releases.SELF_DRAFTING_METHODS:
        return "self_drafting"
    is_lossless = spec.rejection_sample_method in LOSSLESS_RULES
    if not is_lossless or options.verifies_lossily(config.additional_config):
        return "lossy_verification"
    return "watermark" if config.watermark_config is not None else None


def reason_for_no_lookup(config: VllmConfig) -> str | None:
    why = obstacle(config)
    return WHY_UNUSED[why] if why else reason_for_no_drafter(config)


def max_rows(config: VllmConfig) -> int:
    """Returns the most rows that the platform has planned for a decode step, at the drafter's k.

    A longer draft uses only rows that a small batch leaves over. So the platform's buffers, and the
    capacity of its experts' dispatch, stay as they are.
    """
    scheduler, compilation = config.scheduler_config, config.compilation_config
    rows = scheduler.max_num_seqs * (spec_config(config).method_k + 1)
    if compilation.cudagraph_mode.has_full_cudagraphs():
        rows = min(rows, decode_cudagraph_capture_max_tokens(compilation))
    return min(rows, scheduler.max_num_batched_tokens)


def _max_k(config: VllmConfig) -> int:
    return min(max_rows(config), _MAX_ROWS_PER_REQUEST) - 1


def _autoregressive_heads() -> tuple[type, ...]:
    """Returns the heads that draft token by token, and so can stop before a step's width."""
    # Nothing of the runner may be imported before a platform's worker has patched it.
    from vllm.v1.worker.gpu.spec_decode.eagle import config as eagle
    from vllm.v1.worker.gpu.spec_decode.mtp.config import MTPSpeculatorConfig

    return eagle.EagleSpeculatorConfig, eagle.Eagle3SpeculatorConfig, MTPSpeculatorConfig


# Each of these keeps a copy from being longer than the drafter's k.
_REASONS_FOR_NO_LONGER_LOOKUP: hazards.Reasons = {
    "the length is not tuned, so every step would verify the longest draft": lambda c: (
        spec_config(c).length_control is not LengthControl.TUNED
    ),
    "only EAGLE, EAGLE-3 and an MTP head of one module can draft less than a step's width": (
        lambda c: (
            type(c.speculative_config.speculator_config) not in _autoregressive_heads()
            or c.speculative_config.num_mtp_modules() > 1
        )
    ),
    "num_speculative_tokens_per_batch_size sets the lengths": lambda c: (
        c.speculative_config.num_speculative_tokens_per_batch_size
    ),
    "the model keeps a recurrent state for each row of the longest draft": lambda c: (
        models.is_recurrent(c.model_config)
    ),
    "the platform's code for this model may size its state by the longest draft": lambda c: (
        models.has_own_code(c.model_config) and c.model_config.architecture not in _SPARSE_MODELS
    ),
    "a KV connector lays out its transfers by the longest draft": lambda c: c.kv_transfer_config,
    "a data-parallel rank cannot know whether the others' batches have rows to spare": (
        ranks_share_experts
    ),
    "the platform's steps have no rows to spare: raise --max-num-seqs or the graph sizes": (
        lambda c: _max_k(c) <= spec_config(c).method_k
    ),
}


def reason_for_no_longer_lookup(config: VllmConfig) -> str | None:
    """Returns why a lookup would draft no more than the drafter does, or None if it may."""
    return reason_for_no_lookup(config) or hazards.first_that_holds(
        _REASONS_FOR_NO_LONGER_LOOKUP, config
    )


def _refuse(setting: str, reason: str) -> NoReturn:
    raise ValueError(f"{setting} cannot be used here, because {reason}. Remove the setting.")


def add_sources(config: VllmConfig) -> None:
    """Refuses a lookup or a corpus that cannot be had. Raises the ceiling for one, if that is safe.

    The platform has already sized its graphs for the drafter's k, and keeps them.
    """
    ours = spec_config(config)
    if ours.with_lookup and (reason := reason_for_no_lookup(config)):
        _refuse(WITH_LOOKUP, reason)
    if ours.corpus and (why := obstacle(config)):
        _refuse(CORPUS, WHY_UNUSED[why])
    if not ours.outdrafts_the_drafter or reason_for_no_longer_lookup(config):
        return
    spec = config.speculative_config
    ours = replace(ours, max_k=_max_k(config))
    ours.store_in(spec)
    spec.num_speculative_tokens = ours.max_k
    compilation = config.compilation_config
    if not compilation.cudagraph_mode.has_full_cudagraphs():
        return
    most = compilation.max_decode_cudagraph_capture_tokens = max_rows(config)
    # With 2 or more draft tokens, vLLM expects this list to have the sizes of the graphs for the
    # drafter's later passes. A drafter of one token had none.
    later_steps = {min(size, most) for size in config.get_draft_decode_cudagraph_request_sizes()}
    compilation.cudagraph_capture_sizes = sorted(
        {*compilation.cudagraph_capture_sizes, *later_steps}
    )
