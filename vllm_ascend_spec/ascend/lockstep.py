"""The runner of a data-parallel rank that shares experts, and so meets the others in every layer.

One exchange between the hosts settles a step: its graph, and the passes that draft for the next.
It holds only what the schedulers planned, so no device is waited for.
"""

from collections.abc import Callable
from copy import copy
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_dp_group

from vllm_ascend_spec import upstream
from vllm_ascend_spec.ascend.graphs.step_graphs import StepGraphs
from vllm_ascend_spec.ascend.runner import AscendRunner
from vllm_ascend_spec.ascend.runtime.emulator.audit import MarkHostTensors
from vllm_ascend_spec.speculation.methods.drafter import Drafter
from vllm_ascend_spec.speculation.protocol import Agreement, StepPlan
from vllm_ascend_spec.speculation.scheduler.agreement import (
    LengthVote,
    agree,
)
from vllm_ascend_spec.upstream import carriers


class LockstepRunner(AscendRunner):
    speculator: Any
    agreement = Agreement()  # the latest
    _has_voted = False  # Start-up runs the same steps on all ranks, with no vote.

    @property
    def dp_size(self) -> int:
        """On a graph, vLLM's own exchange would have nothing left to settle."""
        return 1 if self._graphs else super().dp_size

    @property
    def _drafts_in_lockstep(self) -> bool:
        return self.speculator is not None and self.speculator.meets_other_ranks

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if isinstance(self.speculator, Drafter) and not self.speculator.meets_other_ranks:
            self.speculator.forget_other_ranks()
        if self._drafts_in_lockstep:
            upstream.decorate(self.speculator, "propose", self._propose_agreed_length)

    def _propose_agreed_length(
        self, propose: Callable[..., Tensor], *args: Any, **kwargs: Any
    ) -> Tensor:
        if self._has_voted:
            kwargs["num_speculative_tokens"] = self.agreement.k
        return propose(*args, **kwargs)

    def capture_model(self, *, profile_only: bool = False) -> int:
        with MarkHostTensors():  # a capture reads the ranks' sizes from one
            return super().capture_model(profile_only=profile_only)

    def _vote(self, own: LengthVote) -> None:
        group = get_dp_group()
        ballots = torch.zeros(group.world_size, len(own), dtype=torch.int32, device="cpu")
        ballots.numpy()[group.rank_in_group] = own
        cast = [LengthVote(*row) for row in group.cpu_all_reduce_(ballots).tolist()]
        self.agreement = agree(cast, self.agreement.leader)
        self._has_voted = True
        if isinstance(graphs := self.cudagraph_manager, StepGraphs):
            graphs.follow(self.agreement, self._drafts_in_lockstep)
            self._graphs = graphs.target and graphs

    def execute_model(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        own = _without_drafts_past(self.agreement.k, scheduler_output)
        return super().execute_model(own, *args, **kwargs)

    def gather_batch_req_state(self, output: Any, dummy_run: bool) -> Any:
        state, uniform = super().gather_batch_req_state(output, dummy_run)
        if not dummy_run:
            rows, wanted = state.num_scheduled_tokens, output.num_spec_tokens_to_schedule
            prefilled = rows[state.is_prefilling_np].sum()
            planned = StepPlan.of(output).request_max_k
            cap = wanted if planned is None else planned
            self._vote(LengthVote(len(rows), rows.max() - 1, prefilled, wanted, cap))
            output.num_spec_tokens_to_schedule = min(wanted, self.agreement.k)
        return state, uniform

    def sample_tokens(self, grammar_output: Any) -> Any:
        result = super().sample_tokens(grammar_output)
        if plain := getattr(result, "model_runner_output", None):
            result.model_runner_output = carriers.with_agreement(plain, self.agreement)
        return result

    @torch.inference_mode()
    def _dummy_run(self, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("uniform_decode"):  # at start-up, when all ranks do alike
            return super()._dummy_run(*args, **kwargs)
        if isinstance(graphs := self.cudagraph_manager, StepGraphs):
            graphs.choose(None)
        self._vote(LengthVote())
        if self._graphs:
            return self._graphs.run_idle()
        speculator = self.speculator if self._drafts_in_lockstep else None
        with upstream.temporarily(self, speculator=speculator):
            return super()._dummy_run(*args, **kwargs)


def _without_drafts_past(length: int, output: Any) -> Any:
    """A copy. A follower's scheduler hears late of a shorter length, and its rows for drafts that
    were never made would hide from the leader what it saved. They count as rejected."""
    output, drafts = copy(output), output.scheduled_spec_decode_tokens
    spare = {name: len(each) - length for name, each in drafts.items() if len(each) > length}
    if spare and not output.has_structured_output_requests:  # whose masks have a row a draft
        rows = output.num_scheduled_tokens
        output.num_scheduled_tokens = {name: rows[name] - spare.get(name, 0) for name in rows}
        output.total_num_scheduled_tokens -= sum(spare.values())
        output.scheduled_spec_decode_tokens = {n: d[:length] for n, d in drafts.items() if length}
    return output
