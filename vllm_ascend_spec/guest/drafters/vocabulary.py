"""Restricts the drafter of a platform's own speculator to the tokens of `draft_vocabulary`.

The drafter gets LM heads with only the listed rows. A greedy draft token is then the best column,
mapped to its token. For a drawn one, the logits are first spread over the whole vocabulary, so the
rejection sampler sees the distribution that it was drawn from.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.v1.worker.gpu.spec_decode.dflash2.speculator import DFlash2Speculator
from vllm.v1.worker.gpu.spec_decode.dspark.speculator import DSparkSpeculator
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator

from vllm_ascend_spec import upstream
from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.speculation.catalog import DRAFT_VOCABULARY
from vllm_ascend_spec.speculation.methods.block.candidates import map_candidates
from vllm_ascend_spec.speculation.methods.listed_vocabulary import ListedVocabulary

_FEATURES_AT_ONCE = 128  # The logits of so many rows take under 100 MB.
# A cut head's logits may differ by this share from the whole head's. Rounding to bfloat16 or
# quantizing the activations makes a few percent, and wrong rows make over 100.
_TOLERANCE = 0.2


def restrict(speculator: DraftModelSpeculator, tokens: Sequence[int]) -> None:
    """Runs once the drafter is loaded, and before any graph is captured."""
    model = speculator.model
    processor = _logits_processor(model)
    cut = partial(_with_rows, processor, speculator.dtype, speculator.device)
    listed = ListedVocabulary(model, tokens, speculator.vocab_size, cut)
    if hasattr(model, "draft_id_to_target_id"):
        # Such a head maps its columns to tokens itself, by a map that no longer fits them.
        model.draft_id_to_target_id = None
        model.compute_logits = partial(processor, model.lm_head)
    if isinstance(speculator, DSparkSpeculator):
        _map_markov_steps(speculator, listed)
    elif isinstance(speculator, DFlash2Speculator):
        map_candidates(model, listed.tokens)
    elif speculator.draft_logits is None:
        upstream.decorate(speculator, "sample_draft", partial(_as_tokens, listed))
    else:
        upstream.decorate(speculator, "compute_draft_logits", partial(_spread, listed))
    logger.info("The drafter scores %d listed tokens.", len(listed.tokens))


def _as_tokens(
    listed: ListedVocabulary, choose: Callable[..., Tensor], *args: Any, **kwargs: Any
) -> Tensor:
    return listed.tokens.index_select(0, choose(*args, **kwargs))


def _spread(
    listed: ListedVocabulary, compute: Callable[..., Tensor], *args: Any, **kwargs: Any
) -> Tensor:
    return listed.spread(compute(*args, **kwargs))


def _map_markov_steps(speculator: DSparkSpeculator, listed: ListedVocabulary) -> None:
    """DSpark adds its Markov head's bias to the listed columns, and then samples by itself."""
    if speculator.draft_logits is None:
        upstream.decorate(speculator, "_sample_logits", partial(_as_tokens, listed))
        return
    speculator._d2t_scatter_index = None
    speculator._fuse_markov_bias = False  # The sampling kernel would add it to the spread logits.
    upstream.decorate(
        speculator,
        "_sample_logits",
        lambda sample, logits, *args: sample(listed.spread(logits), *args),
    )


def _logits_processor(model: nn.Module) -> LogitsProcessor:
    of_candidates = getattr(model, "candidate_logits_processor", None)  # DFlash2's second one
    others = (each for each in model.modules() if each is not of_candidates)
    processors = [each for each in others if isinstance(each, LogitsProcessor)]
    if len(processors) != 1 or not any(isinstance(m, ParallelLMHead) for m in model.modules()):
        raise _refusal(f"{type(model).__name__} does not compute its logits with an LM head alone")
    return processors[0]


def _refusal(cause: str) -> ValueError:
    return ValueError(f"{DRAFT_VOCABULARY} cannot be applied: {cause}. Remove the setting.")


@torch.no_grad()
def _with_rows(
    processor: LogitsProcessor,
    dtype: torch.dtype,
    device: torch.device,
    head: ParallelLMHead,
    rows: Tensor,
) -> nn.Module:
    """Returns a new LM head that has only these rows of `head`, and is sharded like it.

    The rows are read as the logits of unit vectors. So it does not matter how the platform has
    sharded, laid out or quantized the weight. Every rank that shares the head must make this call.
    """
    rows = rows.to(device)

    def logits(layer: ParallelLMHead, states: Tensor) -> Tensor:
        return processor._get_logits(states.to(device, dtype), layer, None)

    def listed_logits(states: Tensor) -> Tensor:
        return logits(head, states).index_select(1, rows).to(dtype)

    units = torch.eye(head.embedding_dim, dtype=dtype, device="cpu")
    weight = torch.cat([listed_logits(part) for part in units.split(_FEATURES_AT_ONCE)]).T
    with torch.device(device):
        # vllm-ascend chooses a head's group of ranks by its prefix.
        cut = ParallelLMHead(
            *weight.shape, params_dtype=dtype, prefix=head.prefix, disable_tp=head.tp_size == 1
        )
    cut.weight_loader(cut.weight, weight)
    cut.quant_method.process_weights_after_loading(cut)

    generator = torch.Generator("cpu").manual_seed(0)  # Every rank must score the same states.
    states = torch.randn(8, head.embedding_dim, generator=generator, device="cpu")
    expected = listed_logits(states).float()
    error = logits(cut, states)[:, : len(rows)].float() - expected
    if not error.norm() <= _TOLERANCE * expected.norm():
        raise _refusal("a copy of the LM head's listed rows gives other logits than the head does")
    return cut
