"""What a guest adds to another platform's worker, through vLLM's worker extension.

vLLM imports this module before the platform has patched the runner's modules, so those are imported
only inside functions.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from vllm.utils.import_utils import resolve_obj_by_qualname

from vllm_ascend_spec import upstream
from vllm_ascend_spec.speculation.config import changes_length
from vllm_ascend_spec.speculation.protocol import StepPlan
from vllm_ascend_spec.speculation.scheduler.lengths import coarser_capture_shapes

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    from vllm_ascend_spec.speculation.lookup.salts import SaltedHistory


class GuestExtension:
    """vLLM mixes this class into the platform's worker, so `self` is that worker."""

    def init_worker_extension(self: Any) -> None:
        from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator
        from vllm.v1.worker.gpu.spec_decode.suffix.speculator import SuffixSpeculator

        from vllm_ascend_spec.guest.real_drafts import count_real_drafts
        from vllm_ascend_spec.speculation.lookup.salts import SaltedHistory
        from vllm_ascend_spec.speculation.proposer import Proposer

        runner = self.model_runner
        speculator = runner.speculator
        if changes_length(self.vllm_config):
            upstream.choose_graph_shapes(runner, coarser_capture_shapes(self.vllm_config))
        if isinstance(speculator, Proposer) and not isinstance(speculator, DraftModelSpeculator):
            upstream.decorate(runner, "load_model", partial(_load_proposer_too, runner))
        if isinstance(speculator, SuffixSpeculator):
            salted = SaltedHistory(speculator)
            for name in ("add_request", "on_requests_finished", "propose"):
                upstream.decorate(speculator, name, getattr(salted, name))
            upstream.decorate(runner, "add_requests", partial(_pass_salts_on, salted))
        count_real_drafts(runner)


@cache
def __getattr__(name: str) -> type:
    """Builds a class that combines our worker extension with the user's, since vLLM takes only one.

    Its name is `GuestExtension+their:module:Class`, with colons for the dots of the user's class.
    """
    if "+" not in name:
        raise AttributeError(name)
    theirs = resolve_obj_by_qualname(name.partition("+")[2].replace(":", "."))

    def init_both(worker: Any) -> None:
        GuestExtension.init_worker_extension(worker)
        if hasattr(theirs, "init_worker_extension"):
            theirs.init_worker_extension(worker)

    return type(theirs.__name__, (theirs,), {"init_worker_extension": init_both})


def _load_proposer_too(
    runner: "GPUModelRunner", load: Callable[..., None], *args: Any, **kwargs: Any
) -> None:
    """Calls the proposer's `load_model`, which vLLM does only for a `DraftModelSpeculator`."""
    load(*args, **kwargs)
    runner.speculator.load_model(runner.model)


def _pass_salts_on(
    salted: "SaltedHistory", add_requests: Callable[..., None], output: "SchedulerOutput"
) -> None:
    """Gives `salted` the salts of a step's new requests before the runner adds them."""
    salted.begin_step(StepPlan.of(output))
    add_requests(output)
