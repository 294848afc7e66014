"""The one table of stand-ins, and their registration with vLLM."""

from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any

from vllm.triton_utils.dispatcher import register_kernels

from vllm_ascend_spec import upstream
from vllm_ascend_spec.kernels.bookkeeping import (
    corpus,
    drafter_inputs,
    input_batch,
    logits,
    logprobs,
    lookup,
    sampling,
)
from vllm_ascend_spec.kernels.bookkeeping.block_tables import TensorBlockTables
from vllm_ascend_spec.kernels.choice import Kernels

RUNNER = "vllm.v1.worker.gpu."


@dataclass(frozen=True)
class StandIn:
    function: Any
    # Upstream's kernel lowers for Ascend. With Triton-Ascend it stays: one launch, not a dozen.
    fused_on_ascend: bool = False


_DRAFT_MODEL = "spec_decode.standalone_ar.speculator."
_EAGLE = "spec_decode.target_dependent_ar.speculator."
_NGRAM = "spec_decode.ngram.speculator."
_SUFFIX = "spec_decode.suffix.speculator."

# A kernel, or the function that launches it, under RUNNER -> what replaces it.
STAND_INS = {
    "buffer_utils._apply_write_kernel": StandIn(input_batch.apply_write),
    "input_batch.prepare_prefill_inputs": StandIn(input_batch.prepare_prefill_inputs, True),
    "input_batch.prepare_pos_seq_lens": StandIn(input_batch.prepare_pos_seq_lens, True),
    "input_batch.combine_sampled_and_draft_tokens": StandIn(
        input_batch.combine_sampled_and_draft_tokens, True
    ),
    "input_batch.expand_idx_mapping": StandIn(input_batch.expand_idx_mapping, True),
    "input_batch.get_num_sampled_and_rejected": StandIn(
        input_batch.get_num_sampled_and_rejected, True
    ),
    "input_batch.post_update": StandIn(input_batch.post_update, True),
    "input_batch.post_update_num_computed_tokens": StandIn(
        input_batch.post_update_num_computed_tokens, True
    ),
    "metrics.logits.get_num_nans": StandIn(logprobs.get_num_nans),
    "sample.bad_words.apply_bad_words": StandIn(logits.apply_bad_words),
    "sample.greedy_argmax.greedy_argmax": StandIn(sampling.greedy_argmax),
    "sample.gumbel.apply_temperature": StandIn(logits.apply_temperature),
    "sample.gumbel.gumbel_sample": StandIn(sampling.gumbel_sample),
    "sample.logit_bias.apply_logit_bias": StandIn(logits.apply_logit_bias),
    "sample.logprob.compute_token_logprobs": StandIn(logprobs.compute_token_logprobs),
    "sample.logprob._fill_logprob_token_ids_kernel": StandIn(logprobs.fill_logprob_token_ids),
    "sample.logprob._ranks_kernel": StandIn(logprobs.ranks),
    "sample.min_p.apply_min_p": StandIn(logits.apply_min_p),
    "sample.penalties.apply_penalties": StandIn(logits.apply_penalties),
    "sample.penalties.bincount": StandIn(logits.bincount),
    "sample.prompt_logprob.get_prompt_logprobs_token_ids": StandIn(
        logprobs.get_prompt_logprobs_token_ids
    ),
    "sample.states.apply_top_k_top_p": StandIn(logits.apply_top_k_top_p),
    "sample.thinking_budget.apply_thinking_budget": StandIn(logits.apply_thinking_budget),
    "structured_outputs._apply_grammar_bitmask_kernel": StandIn(logits.apply_grammar_bitmask),
    _DRAFT_MODEL + "prepare_prefill_inputs": StandIn(
        drafter_inputs.prepare_draft_model_inputs, True
    ),
    _EAGLE + "prepare_prefill_inputs": StandIn(drafter_inputs.prepare_eagle_inputs, True),
    _EAGLE + "_prepare_decode_inputs_kernel": StandIn(
        drafter_inputs.prepare_eagle_decode_inputs, True
    ),
    _EAGLE + "update_draft_inputs": StandIn(drafter_inputs.update_eagle_inputs, True),
    _NGRAM + "_ngram_scan_kernel": StandIn(lookup.ngram_scan),
    _NGRAM + "_ngram_finalize_kernel": StandIn(lookup.ngram_finalize),
    _SUFFIX + "_suffix_local_scan_kernel": StandIn(lookup.suffix_scan),
    _SUFFIX + "_suffix_finalize_kernel": StandIn(lookup.suffix_finalize),
    _SUFFIX + "_suffix_ingest_kernel": StandIn(corpus.ingest),
}
# Upstream's top-k and top-p kernel fails in Triton's interpreter, so reference mode lacks it too.
_NEEDS_A_GPU = "sample.states.apply_top_k_top_p"


def locate(name: str) -> tuple[ModuleType, str]:
    """The module and attribute that a stand-in replaces."""
    module, attribute = (RUNNER + name).rsplit(".", 1)
    return import_module(module), attribute


def register(kernels: Kernels) -> None:
    if kernels is Kernels.REFERENCE:
        names = [_NEEDS_A_GPU]
    else:
        fuses = kernels is Kernels.TRITON
        names = [name for name, row in STAND_INS.items() if not (fuses and row.fused_on_ascend)]
        upstream.allow_lookup_speculators_without_triton()
        upstream.replace_block_tables(TensorBlockTables)
    register_kernels({RUNNER + name: STAND_INS[name].function for name in names})
