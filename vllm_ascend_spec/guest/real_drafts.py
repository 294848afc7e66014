"""Keeps filler out of a runner's counts of drafts. The drafts themselves stay as they are."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator
from vllm.v1.worker.gpu.spec_decode.suffix.speculator import SuffixSpeculator

from vllm_ascend_spec import upstream
from vllm_ascend_spec.speculation.lookup.ngram import NgramProposer
from vllm_ascend_spec.speculation.lookup.suffix import SuffixProposer
from vllm_ascend_spec.speculation.proposer import Proposer

# A speculator that puts some token in the place of a missing draft -> its real drafts.
_COUNT_FOUND: dict[type, Callable[[Any, Any], Tensor]] = {
    Proposer: lambda proposer, batch: proposer.num_found,
    NgramGPUSpeculator: NgramProposer.count_found,
    SuffixSpeculator: SuffixProposer.count_found,
}


def count_real_drafts(runner: Any) -> None:
    speculator = runner.speculator
    kind = next((kind for kind in _COUNT_FOUND if isinstance(speculator, kind)), None)
    if kind is None:
        return
    found = torch.zeros(runner.max_num_reqs, dtype=torch.int64, device=runner.device)  # by slot

    def propose(original: Callable[..., Any], input_batch: Any, *args: Any, **kwargs: Any) -> Any:
        drafts = original(input_batch, *args, **kwargs)
        if input_batch.num_reqs and not kwargs.get("dummy_run"):
            found[input_batch.idx_mapping] = _COUNT_FOUND[kind](speculator, input_batch).long()
        return drafts

    def count(original: Callable[[Any], Any], batch: Any) -> tuple[Any, Any]:
        drafted, verified = original(batch)
        if drafted is None:
            return None, None
        real = found[batch.idx_mapping]
        return drafted.minimum(real), verified.minimum(real)

    upstream.decorate(speculator, "propose", propose)
    upstream.decorate(runner, "_get_num_drafted_and_verified", count)
