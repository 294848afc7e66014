"""Changes the draft length in the same step on all data-parallel ranks that share experts.

If their requests differ in rows, all ranks run eagerly, and if a drafter with experts makes more
passes on one of them, they hang. No scheduler can prevent that: each schedules a step before it has
heard of the last, and an idle one hears nothing. So the schedulers make room for the ceiling, and
the workers, which meet in every step, set the length. In one step a worker

1. cuts its requests' drafts, or its dummy request, to the length that was agreed a step ago,
2. votes on the next length, inside the exchange by which vLLM picks the step's graph, and
3. drafts that many tokens.

vllm-ascend skips that exchange on some decode nodes, whose ranks may then differ in rows. There
each rank follows its own vote, and its drafter makes the ceiling's passes, as it does without us.
"""

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import TYPE_CHECKING, Any

from vllm_ascend_spec import upstream
from vllm_ascend_spec.speculation.config import spec_config
from vllm_ascend_spec.speculation.protocol import Agreement, LengthVote, StepPlan
from vllm_ascend_spec.speculation.scheduler.agreement import agree
from vllm_ascend_spec.speculation.scheduler.cuts import without_drafts_past
from vllm_ascend_spec.upstream import carriers

if TYPE_CHECKING:
    from torch import Tensor
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner


class RankAgreement:
    """Wraps a runner and its speculator.

    Start-up's steps pass through unchanged, because the length stays at the ceiling until some rank
    has a request.
    """

    def __init__(self, runner: "GPUModelRunner") -> None:
        self._runner = runner
        self._max_k = spec_config(runner.vllm_config).max_k
        self._agreed = Agreement(k=self._max_k)
        self._has_heard = False  # The other ranks took part in the latest agreement.
        upstream.decorate(runner, "execute_model", self._execute_model)
        upstream.decorate(runner, "sample_tokens", self._sample_tokens)
        upstream.decorate(runner.speculator, "propose", self._propose)

    def _execute_model(
        self, execute: Callable[..., Any], output: "SchedulerOutput", *args: Any, **kwargs: Any
    ) -> Any:
        if not output.total_num_scheduled_tokens:  # Such a step meets no other rank.
            return execute(output, *args, **kwargs)
        k = self._agreed.k
        if kwargs.get("dummy_run"):
            # A rank also makes a dummy step while it cannot schedule the requests that it has.
            vote = LengthVote(sits_out=self._runner.req_states.num_reqs > 0)
            output = self._narrowed(output, k)
        else:
            vote = StepPlan.of(output).vote or LengthVote()
            output = without_drafts_past(k, output)
        vote = vote._replace(verified=k)

        self._has_heard = False
        receive = partial(self._receive, output)
        with upstream.added_to_dp_exchange((self._agreed.leader, *vote), receive):
            result = execute(output, *args, **kwargs)
        if not self._has_heard:
            self._agreed = agree([vote], 0)._replace(leader=self._runner.dp_rank)
        return result

    def _narrowed(self, dummy: "SchedulerOutput", k: int) -> "SchedulerOutput":
        """Returns an idle rank's step with rows for k draft tokens. vLLM gives it the ceiling's."""
        widest = self._runner.decode_query_len
        if set(dummy.num_scheduled_tokens.values()) != {widest}:
            return dummy
        rows = widest - self._max_k + k
        narrow = copy(dummy)
        narrow.num_scheduled_tokens = dict.fromkeys(dummy.num_scheduled_tokens, rows)
        narrow.total_num_scheduled_tokens = rows * len(dummy.num_scheduled_tokens)
        return narrow

    def _receive(self, output: "SchedulerOutput", ballots: list[list[int]]) -> None:
        # The result depends only on what was exchanged, so the ranks cannot come to differ.
        last_leader = ballots[0][0]
        self._agreed = agree([LengthVote._make(ballot[1:]) for ballot in ballots], last_leader)
        self._has_heard = True
        if StepPlan.of(output).vote:
            output.num_spec_tokens_to_schedule = self._agreed.k  # The runner has yet to read it.

    def _propose(self, propose: Callable[..., "Tensor"], *args: Any, **kwargs: Any) -> "Tensor":
        """Has an idle rank's drafter make the passes that the busy ranks' drafters make."""
        if kwargs.get("dummy_run") and self._has_heard and self._agreed.k < self._max_k:
            skips_drafts = kwargs.get("num_speculative_tokens") == 0  # Then all ranks do.
            kwargs["num_speculative_tokens"] = 0 if skips_drafts else self._agreed.k
        return propose(*args, **kwargs)

    def _sample_tokens(self, sample: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = sample(*args, **kwargs)
        if plain := getattr(result, "model_runner_output", None):
            result.model_runner_output = carriers.with_remarks(plain, agreement=self._agreed)
        return result
