"""Keeps filler out of a runner's counts of draft tokens. The tokens themselves stay as they are.

Some speculators put a valid token in the place of a missing draft token, and the runner would count
that as drafted and verified.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator
from vllm.v1.worker.gpu.spec_decode.suffix.speculator import SuffixSpeculator

from vllm_ascend_spec import upstream
from vllm_ascend_spec.speculation.lookup.ngram import NgramProposer
from vllm_ascend_spec.speculation.lookup.suffix import SuffixProposer
from vllm_ascend_spec.speculation.proposer import Proposer

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

# A class of speculator that uses filler -> a function of such a speculator and the batch, which
# returns [requests] of the number of real draft tokens.
_COUNT_FOUND: dict[type, Callable[[Any, InputBatch], Tensor]] = {
    Proposer: lambda proposer, batch: proposer.num_found,
    NgramGPUSpeculator: NgramProposer.count_found,
    SuffixSpeculator: SuffixProposer.count_found,
}


def count_real_drafts(runner: "GPUModelRunner") -> Tensor | None:
    """Makes the runner count only real draft tokens, if its speculator uses filler.

    Returns the [slots] of those counts that each `propose` updates, or None if there is no filler.
    """
    speculator = runner.speculator
    kind = next((kind for kind in _COUNT_FOUND if isinstance(speculator, kind)), None)
    if kind is None:
        return None
    found = torch.zeros(runner.max_num_reqs, dtype=torch.int64, device=runner.device)  # [slots]

    def propose(
        original: Callable[..., Tensor], input_batch: InputBatch, *args: Any, **kwargs: Any
    ) -> Tensor:
        drafts = original(input_batch, *args, **kwargs)
        if input_batch.num_reqs and not kwargs.get("dummy_run"):
            found[input_batch.idx_mapping] = _COUNT_FOUND[kind](speculator, input_batch).long()
        return drafts

    def count(
        original: Callable[[InputBatch], Any], batch: InputBatch
    ) -> tuple[Tensor | None, Tensor | None]:
        drafted, verified = original(batch)
        if drafted is None:
            return None, None
        real = found[batch.idx_mapping]
        return drafted.minimum(real), verified.minimum(real)

    upstream.decorate(speculator, "propose", propose)
    upstream.decorate(runner, "_get_num_drafted_and_verified", count)
    return found
