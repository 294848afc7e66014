"""What a guest adds to another platform's worker, through vLLM's worker extension.

vLLM imports this module before the platform has patched the runner's modules, so those are imported
only inside functions.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from vllm.utils.import_utils import resolve_obj_by_qualname

from vllm_ascend_spec import detection, upstream
from vllm_ascend_spec.guest import copies, recurrent_probe
from vllm_ascend_spec.speculation import new_weights
from vllm_ascend_spec.speculation.config import changes_length, spec_config
from vllm_ascend_spec.speculation.protocol import StepPlan
from vllm_ascend_spec.speculation.scheduler.agreement import ranks_share_experts
from vllm_ascend_spec.speculation.scheduler.lengths import coarser_capture_shapes

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    from vllm_ascend_spec.speculation.lookup.salts import SaltedHistory


class GuestExtension:
    """vLLM mixes this class into the platform's worker, so `self` is that worker.

    vLLM takes only one extension, so this one adds the user's, and calls its two hooks.
    """

    def init_worker_extension(self: Any) -> None:
        from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator
        from vllm.v1.worker.gpu.spec_decode.suffix.speculator import SuffixSpeculator

        from vllm_ascend_spec.guest.drafters.install import wrap_drafter_loading
        from vllm_ascend_spec.guest.mixer import GuestMixer
        from vllm_ascend_spec.guest.ranks import RankAgreement
        from vllm_ascend_spec.guest.real_drafts import count_real_drafts
        from vllm_ascend_spec.speculation.lookup.salts import SaltedHistory
        from vllm_ascend_spec.speculation.proposer import Proposer

        runner = self.model_runner
        speculator = runner.speculator
        recurrent_probe.probe(self.vllm_config, runner.device)  # It may fix the length.
        wrap_drafter_loading(self.vllm_config, speculator)
        if changes_length(self.vllm_config):
            upstream.choose_graph_shapes(runner, coarser_capture_shapes(self.vllm_config))
            if detection.platform_name() == detection.VLLM_ASCEND:
                upstream.give_mla_graphs_their_own_rows(runner)
        if isinstance(speculator, Proposer) and not isinstance(speculator, DraftModelSpeculator):
            upstream.decorate(runner, "load_model", partial(_load_proposer_too, runner))
        upstream.decorate(runner, "load_model", partial(_watch_for_new_weights, runner))
        if isinstance(speculator, SuffixSpeculator):
            salted = SaltedHistory(speculator)
            for name in ("add_request", "on_requests_finished", "propose"):
                upstream.decorate(speculator, name, getattr(salted, name))
            upstream.decorate(runner, "add_requests", partial(_pass_salts_on, salted))
        num_found = count_real_drafts(runner)
        # Only a pipeline's last stage has a speculator.
        if speculator is not None and not copies.obstacle(self.vllm_config):
            ours = spec_config(self.vllm_config)
            if ours.max_k > ours.method_k:
                upstream.limit_draft_steps(speculator, ours.method_k)
            self.draft_mixer = GuestMixer(runner, num_found)
        if changes_length(self.vllm_config) and ranks_share_experts(self.vllm_config):
            RankAgreement(runner)  # It comes last, so that every other wrapper sees the cut step.

        if theirs := _users_extension(self.vllm_config):
            upstream.add_worker_extension(type(self), theirs)
            if hasattr(theirs, "init_worker_extension"):
                theirs.init_worker_extension(self)

    def destroy_worker_extension(self: Any) -> None:
        theirs = _users_extension(self.vllm_config)
        if hasattr(theirs, "destroy_worker_extension"):
            theirs.destroy_worker_extension(self)


def _users_extension(config: "VllmConfig") -> Any:
    """Returns the class that the user gave as `--worker-extension-cls`, or None."""
    name = spec_config(config).users_worker_extension
    return resolve_obj_by_qualname(name) if name else None


def _load_proposer_too(
    runner: "GPUModelRunner", load: Callable[..., None], *args: Any, **kwargs: Any
) -> None:
    """Calls the proposer's `load_model`, which vLLM does only for a `DraftModelSpeculator`."""
    load(*args, **kwargs)
    runner.speculator.load_model(runner.model)


def _watch_for_new_weights(
    runner: "GPUModelRunner", load_model: Callable[..., None], *args: Any, **kwargs: Any
) -> None:
    """Announces each later call of the target's `load_weights`, through which updates come."""

    def load_weights(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        new_weights.announce(runner)
        return original(*args, **kwargs)

    load_model(*args, **kwargs)
    if hasattr(runner.model, "load_weights"):
        upstream.decorate(runner.model, "load_weights", load_weights)


def _pass_salts_on(
    salted: "SaltedHistory", add_requests: Callable[..., None], output: "SchedulerOutput"
) -> None:
    """Gives `salted` the salts of a step's new requests before the runner adds them."""
    salted.begin_step(StepPlan.of(output))
    add_requests(output)
