"""What a guest adds to another platform's worker, through vLLM's worker extension."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator
from vllm.v1.worker.gpu.spec_decode.suffix.speculator import SuffixSpeculator

from vllm_ascend_spec import upstream
from vllm_ascend_spec.guest import graphs
from vllm_ascend_spec.proposers import Proposer
from vllm_ascend_spec.proposers.ngram import NgramProposer
from vllm_ascend_spec.proposers.suffix import SuffixProposer
from vllm_ascend_spec.scheduling.control import Control, control_of

# A speculator that fills the place of a missing draft with some token -> its real drafts.
_COUNT_FOUND: dict[type, Callable[[Any, Any], Tensor]] = {
    Proposer: lambda proposer, batch: proposer.num_found,
    NgramGPUSpeculator: NgramProposer.count_found,
    SuffixSpeculator: SuffixProposer.count_found,
}


class GuestExtension:
    def init_worker_extension(self: Any) -> None:
        runner, speculator = self.model_runner, self.model_runner.speculator
        if control_of(self.vllm_config) is Control.TUNES:
            upstream.choose_graph_shapes(runner, graphs.fewer_shapes(self.vllm_config))
        if isinstance(speculator, Proposer) and not isinstance(speculator, DraftModelSpeculator):
            upstream.decorate(runner, "load_model", partial(_load_proposer_too, runner))
        for kind, count_found in _COUNT_FOUND.items():
            if isinstance(speculator, kind):
                _RealDrafts(runner, partial(count_found, speculator))
                break


@cache
def __getattr__(name: str) -> type:
    """vLLM takes one extension, so `GuestExtension+their:module:Class` is ours with the user's."""
    if "+" not in name:
        raise AttributeError(name)
    theirs = resolve_obj_by_qualname(name.partition("+")[2].replace(":", "."))

    def init_both(worker: Any) -> None:
        GuestExtension.init_worker_extension(worker)
        if hasattr(theirs, "init_worker_extension"):
            theirs.init_worker_extension(worker)

    return type(theirs.__name__, (theirs,), {"init_worker_extension": init_both})


def _load_proposer_too(runner: Any, load: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    load(*args, **kwargs)
    runner.speculator.load_model(runner.model)


class _RealDrafts:
    """Keeps filler out of the runner's counts. The drafts themselves stay as they are."""

    def __init__(self, runner: Any, count_found: Callable[[Any], Tensor]) -> None:
        self._count_found = count_found
        self._found = torch.zeros(runner.max_num_reqs, dtype=torch.int64, device=runner.device)
        upstream.decorate(runner.speculator, "propose", self._propose)
        upstream.decorate(runner, "_get_num_drafted_and_verified", self._counts)

    def _propose(
        self, propose: Callable[..., Tensor], input_batch: Any, *args: Any, **kwargs: Any
    ) -> Tensor:
        drafts = propose(input_batch, *args, **kwargs)
        if input_batch.num_reqs and not kwargs.get("dummy_run"):
            self._found[input_batch.idx_mapping] = self._count_found(input_batch).long()
        return drafts

    def _counts(self, count: Callable[[Any], Any], batch: Any) -> tuple[Any, Any]:
        drafted, verified = count(batch)
        if drafted is None:
            return None, None
        found = self._found[batch.idx_mapping]
        return drafted.minimum(found), verified.minimum(found)
