"""Keeps a batch on vLLM's graphs when requests join it at a changing draft length.

Those graphs take only batches in which all requests have as many rows. So vLLM pads a request that
arrives with one token left, as each does on a decode node, but it pads to the ceiling. A request
that has sat out some steps comes back with the draft length of its last one.
"""

from collections.abc import Collection, Mapping

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from vllm_ascend_spec.speculation.scheduler.cuts import cut_drafts
from vllm_ascend_spec.speculation.scheduler.planner import Planner


class Joiners:
    def __init__(self, planner: Planner, requests: Mapping[str, Request]) -> None:
        self._planner = planner
        self._requests = requests
        self._last_batch: Collection[str] = ()

    def even_out(self, output: SchedulerOutput) -> None:
        """Cuts drafts and padding to one length, if requests have joined the batch."""
        if not (batch := output.num_scheduled_tokens):
            return
        new = {data.req_id for data in output.scheduled_new_reqs}  # Resumed ones are among them.
        returning = batch.keys() - self._last_batch - new
        self._last_batch = batch
        if not new and not returning:
            return
        drafts, plans = output.scheduled_spec_decode_tokens, self._planner.plans
        lengths = {
            name: len(drafts.get(name, ()))
            for name in batch.keys() - new
            if not self._requests[name].is_prefill_chunk
        }
        length = max(lengths.values(), default=self._planner.last_k)
        if not returning.isdisjoint(lengths):
            # No draft can grow, so the batch comes down to the shortest that no cap has made.
            uncapped = (n for name, n in lengths.items() if n != plans[name].own_cap)
            length = min(uncapped, default=length)
        # A lookup's long drafts use spare rows, of which the larger batch may have fewer.
        length = min(length, self._planner.longest_by_batch_size[len(batch)])
        cut_drafts(output, [n for n in drafts if n in new or not plans[n].pinned], length)
