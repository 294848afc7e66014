"""The scheduler's part of drafting from a grammar: it follows each reply, and writes the table."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.speculation.config import spec_config
from vllm_ascend_spec.speculation.grammar.automaton import Budget, OverBudget
from vllm_ascend_spec.speculation.grammar.continuations import Continuations, Place
from vllm_ascend_spec.speculation.grammar.ebnf import CannotFollow
from vllm_ascend_spec.speculation.grammar.library import MAX_WORK, Library
from vllm_ascend_spec.speculation.grammar.table import DraftTable, RequestTable, as_rows

# The new work that one step may take, for all its requests. What is left waits for a later step.
WORK_PER_STEP = 3000


@dataclass(slots=True)
class _Reply:
    grammar: object  # vLLM's. Each turn of a streamed input may bring another.
    continuations: Continuations | None = None
    place: Place | None = None
    num_read: int = 0  # So many of the tokens that the grammar has accepted led to `place`.
    is_given_up: bool = False


class GrammarFollower:
    def __init__(
        self,
        vllm_config: VllmConfig,
        manager: StructuredOutputManager,
        count_given_up: Callable[[], None],
    ) -> None:
        self._manager = manager
        self._budget = Budget()
        self._library = Library(vllm_config, manager, self._budget)
        self._count_given_up = count_given_up
        self._no_rows = as_rows({}, spec_config(vllm_config).max_k)
        self._replies: dict[str, _Reply] = {}
        self._steps = 0

    def forget(self, request_id: str) -> None:
        self._replies.pop(request_id, None)

    def table(
        self,
        requests: Sequence[Request],
        wanted: Container[str],
        drafts: Mapping[str, list[int]],
        masks: GrammarOutput,
    ) -> DraftTable:
        """Returns the table for a step that verifies `drafts` under `masks`.

        All of the requests are followed, but only those that are `wanted` get rows.
        """
        self._budget.left = WORK_PER_STEP
        self._steps += 1
        turn = self._steps % len(requests)  # Each request in turn is the first to use the budget.
        places: dict[str, list[Place]] = {}
        for request in (*requests[turn:], *requests[:turn]):
            found = places[request.request_id] = []
            with self._working_for(request.request_id):
                for place in self._places(request, drafts.get(request.request_id, ())):
                    if request.request_id not in wanted:
                        break
                    found.append(place)
        self._work_out(places, masks)
        return {name: self._request_table(name, found) for name, found in places.items()}

    @contextmanager
    def _working_for(self, request_id: str) -> Iterator[None]:
        try:
            yield
        except OverBudget:
            pass
        except CannotFollow as reason:
            self._give_up(request_id, str(reason))
        except Exception:  # A client writes the grammar, and no draft is worth the engine's end.
            logger.exception("Following the grammar of request %s has failed.", request_id)
            self._give_up(request_id, "of an error")

    def _give_up(self, request_id: str, reason: str) -> None:
        reply = self._replies[request_id]
        if not reply.is_given_up:
            reply.is_given_up = True
            self._count_given_up()
            logger.warning_once(
                "A request gets no more drafts from its grammar, because %s. Its reply is not "
                "affected, and the method still drafts for it.",
                reason,
            )

    def _places(self, request: Request, drafts: Sequence[int]) -> Iterator[Place]:
        """Yields the reply's place in its grammar, and then the place after each draft token."""
        structured = request.structured_output_request
        reply = self._replies.get(request.request_id)
        if reply is None or reply.grammar is not structured.grammar:
            reply = self._replies[request.request_id] = _Reply(structured.grammar)
        is_reasoning = structured.reasoning_ended is False and not self._manager.enable_in_reasoning
        if reply.is_given_up or is_reasoning:
            return
        if reply.continuations is None:
            reply.continuations = self._library.continuations_of(request)
            reply.place = reply.continuations.start
        continuations, place = reply.continuations, reply.place
        if continuations.work > MAX_WORK:
            raise CannotFollow("following it has taken too much time and memory")
        unread = self._num_accepted(request) - reply.num_read
        for token in request.all_token_ids[request.num_tokens - unread :]:
            if not (place := place and continuations.after(place, token)):
                if structured.grammar.is_terminated():  # A reply may go on under `ignore_eos`.
                    return
                raise CannotFollow("its reply has taken a way that the drafts' copy of it lacks")
            reply.place = place
            reply.num_read += 1
        for token in (*drafts, -1):
            if not place:
                return
            yield place
            place = continuations.after(place, token)

    def _num_accepted(self, request: Request) -> int:
        """Returns how many of the reply's last tokens the grammar has read. It skips reasoning."""
        grammar = request.structured_output_request.grammar
        if hasattr(grammar, "num_processed_tokens"):
            return grammar.num_processed_tokens
        if self._manager.reasoner_cls and not self._manager.enable_in_reasoning:
            raise CannotFollow("its back end does not tell where the reasoning ended")
        return request.num_output_tokens

    def _work_out(self, places: Mapping[str, list[Place]], masks: GrammarOutput) -> None:
        """Makes the rows that no step has needed before, as far as the budget goes."""
        names = masks.structured_output_request_ids
        bitmasks = masks.grammar_bitmask.reshape(len(names), -1, masks.grammar_bitmask.shape[1])
        bitmasks_of = dict(zip(names, bitmasks, strict=True))
        missing = []
        for name, found in places.items():
            if found and (owner := self._replies[name].continuations):
                # A draft is most often accepted whole or not at all.
                order = [len(found) - 1, *range(len(found) - 1)]
                missing.append(
                    [(name, owner, i) for i in order if found[i] not in owner.known_rows]
                )
        for name, owner, i in (item for items in zip_longest(*missing) for item in items if item):
            if self._budget.left <= 0:
                return
            with self._working_for(name):
                owner.add_rows(places[name][i], bitmasks_of[name][i])

    def _request_table(self, request_id: str, places: list[Place]) -> RequestTable:
        continuations = self._replies[request_id].continuations
        if not (continuations and places):
            return RequestTable([], self._no_rows)
        parts = [continuations.known_rows.get(place, self._no_rows) for place in places]
        return RequestTable([len(rows) for rows in parts], np.concatenate(parts))
