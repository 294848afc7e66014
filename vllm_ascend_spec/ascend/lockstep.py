"""The runner of a data-parallel rank that shares experts with the other ranks.

Such ranks communicate in every layer, so they must all run the same forward passes. One exchange
between their hosts decides a step's graph and the length of its next drafts. The exchange holds
only what the schedulers planned, so it never waits for a device.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_dp_group
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.worker.gpu.model_runner import BatchReqState

from vllm_ascend_spec import upstream
from vllm_ascend_spec.ascend.graphs.step_graphs import StepGraphs
from vllm_ascend_spec.ascend.runner import AscendRunner
from vllm_ascend_spec.ascend.runtime.emulator.audit import MarkHostTensors
from vllm_ascend_spec.speculation.methods.drafter import Drafter
from vllm_ascend_spec.speculation.protocol import Agreement, LengthVote, StepPlan
from vllm_ascend_spec.speculation.scheduler.agreement import agree
from vllm_ascend_spec.speculation.scheduler.cuts import without_drafts_past
from vllm_ascend_spec.upstream import carriers


class LockstepRunner(AscendRunner):
    speculator: Any
    agreement = Agreement()  # The result of the latest vote.
    _has_voted = False  # Start-up runs the same steps on all ranks, with no vote.

    @property
    def dp_size(self) -> int:
        """Is 1 in a step on graphs, so that vLLM skips its own exchange after our vote."""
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
        with MarkHostTensors():  # A capture reads the ranks' batch sizes from a host tensor.
            return super().capture_model(profile_only=profile_only)

    def _vote(self, own: LengthVote) -> None:
        """Exchanges votes with the other ranks, and takes the graph that all agree on."""
        group = get_dp_group()
        votes = torch.zeros(group.world_size, len(own), dtype=torch.int32, device="cpu")
        votes.numpy()[group.rank_in_group] = own
        all_votes = [LengthVote(*row) for row in group.cpu_all_reduce_(votes).tolist()]
        self.agreement = agree(all_votes, self.agreement.leader)
        self._has_voted = True
        if isinstance(graphs := self.cudagraph_manager, StepGraphs):
            graphs.follow(self.agreement, self._drafts_in_lockstep)
            self._graphs = graphs.target and graphs

    def execute_model(self, scheduler_output: SchedulerOutput, *args: Any, **kwargs: Any) -> Any:
        # A follower's scheduler hears late that the length has shrunk. If the rank ran rows for
        # draft tokens that were never made, the leader would not see the time that this saves.
        # A grammar's masks are keyed by request and position, and those with no row are skipped.
        output = without_drafts_past(self.agreement.k, scheduler_output)
        return super().execute_model(output, *args, **kwargs)

    def gather_batch_req_state(
        self, output: SchedulerOutput, dummy_run: bool
    ) -> tuple[BatchReqState | None, int | None]:
        state, uniform_token_count = super().gather_batch_req_state(output, dummy_run)
        if not dummy_run:
            rows = state.num_scheduled_tokens
            wanted = output.num_spec_tokens_to_schedule
            prefilled = rows[state.is_prefilling_np].sum()
            if isinstance(graphs := self.cudagraph_manager, StepGraphs):
                prefilled = graphs.prefilled_rows(state)
            planned = StepPlan.of(output).request_max_k
            cap = wanted if planned is None else planned
            self._vote(
                LengthVote(
                    requests=len(rows),
                    verified=rows.max() - 1,
                    prefilled=prefilled,
                    k=wanted,
                    request_max_k=cap,
                )
            )
            output.num_spec_tokens_to_schedule = min(wanted, self.agreement.k)
        return state, uniform_token_count

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> Any:
        result = super().sample_tokens(grammar_output)
        if plain := getattr(result, "model_runner_output", None):
            result.model_runner_output = carriers.with_remarks(plain, agreement=self.agreement)
        return result

    @torch.inference_mode()
    def _dummy_run(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the step of an idle rank, whose experts the other ranks still need."""
        if not kwargs.get("uniform_decode"):  # This is start-up, when all ranks do the same.
            return super()._dummy_run(*args, **kwargs)
        self._check_weights()
        if isinstance(graphs := self.cudagraph_manager, StepGraphs):
            graphs.choose(None)
        self._vote(LengthVote())
        if self._graphs:
            return self._graphs.run_idle()
        speculator = self.speculator if self._drafts_in_lockstep else None
        with upstream.temporarily(self, speculator=speculator):
            return super()._dummy_run(*args, **kwargs)
