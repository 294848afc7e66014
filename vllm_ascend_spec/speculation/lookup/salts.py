"""Lets suffix decoding draft only from the earlier replies that had the same `cache_salt`.

While the speculator reads a salted request's history, each token is *marked* with the salt's
number. So no match can cross salts, whichever kernels do the matching. A reply with no salt is not
kept at all, unless the operator has set `share_replies`. A LoRA adapter counts as part of the salt.
"""

from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor
from vllm.utils.torch_utils import async_tensor_h2d

from vllm_ascend_spec.speculation.config import spec_config
from vllm_ascend_spec.speculation.protocol import UNPLANNED, StepPlan
from vllm_ascend_spec.speculation.tensors import spread
from vllm_ascend_spec.upstream.carriers import SaltMarks

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import NewRequestData
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.spec_decode.suffix.speculator import SuffixSpeculator


class SaltedHistory:
    """Wraps a suffix speculator's `add_request`, `on_requests_finished` and `propose`.

    Each wrapper takes the speculator's own method of that name, and then that method's arguments.
    """

    def __init__(self, speculator: "SuffixSpeculator") -> None:
        self._speculator = speculator
        self._states = speculator.req_states
        self.marks = SaltMarks(speculator.vllm_config.model_config.get_vocab_size())
        self._keeps_unsalted = spec_config(speculator.vllm_config).share_replies
        self._plan = UNPLANNED
        self._numbers: dict[Hashable, int] = {}  # Salt -> its number, from 1.
        self._salts: dict[int, Hashable] = {}  # Slot -> its request's salt, if it has one.

    def begin_step(self, plan: StepPlan) -> None:
        self._plan = plan

    def add_request(self, original: Callable[..., None], slot: int, data: "NewRequestData") -> None:
        self._salts.pop(slot, None)
        # A request that our scheduler has not seen, such as one of warm-up's, gets a salt of its
        # own. So warm-up loads the kernels that keep a reply, and still nothing is shared.
        salt: Hashable = self._plan.cache_salts.get(data.req_id, ("request", data.req_id))
        if (adapter := data.lora_request) and (salt or self._keeps_unsalted):
            salt = (salt, adapter.lora_name, adapter.lora_path)  # as in vLLM's prefix cache
        if self._speculator.has_corpus and salt:
            if salt not in self._numbers and len(self._numbers) >= self.marks.max_number:
                # A number can be reused only once the corpus has forgotten its replies.
                self._speculator.reset_state()
                live = dict.fromkeys(self._salts.values())
                self._numbers = {salt: number for number, salt in enumerate(live, 1)}
            self._salts[slot] = salt
            self._numbers.setdefault(salt, len(self._numbers) + 1)
        original(slot, data)

    def on_requests_finished(self, original: Callable[..., None], finished: Iterable[str]) -> None:
        slots = {request: self._states.req_id_to_index.get(request) for request in finished}
        kept = {name for name, slot in slots.items() if self._keeps_unsalted or slot in self._salts}
        if kept:
            with self._marking(dict.fromkeys(slots.values(), self._states.max_model_len)):
                original(kept)
        for slot in slots.values():
            self._salts.pop(slot, None)

    def propose(
        self, original: Callable[..., Tensor], input_batch: "InputBatch", *args: Any, **kwargs: Any
    ) -> Tensor:
        if kwargs.get("dummy_run") or not self.applies_to(input_batch):
            return original(input_batch, *args, **kwargs)
        with self.marking(input_batch):
            drafts = original(input_batch, *args, **kwargs)
        return self.marks.unmark_drafts(drafts)

    def applies_to(self, batch: "InputBatch") -> bool:
        """Tells whether the batch may hold a salted request."""
        return bool(self._salts and batch.num_reqs)

    def marking(self, batch: "InputBatch") -> AbstractContextManager[None]:
        """Keeps the batch's histories marked. Tokens that are drafted from them are marked too."""
        if not self.applies_to(batch):
            return nullcontext()
        lengths = (batch.seq_lens_cpu_upper_bound.numpy() + 1).tolist()
        return self._marking(dict(zip(batch.idx_mapping_np.tolist(), lengths, strict=False)))

    def _marking(self, lengths: dict[Any, int]) -> AbstractContextManager[None]:
        """`lengths` maps a slot to the number of tokens to mark, so each pays only for its own."""
        if not (salted := [slot for slot in lengths if slot in self._salts]):
            return nullcontext()
        history = self._states.all_token_ids.gpu
        ends = np.minimum([lengths[slot] for slot in salted], history.shape[1]).cumsum()
        numbers = [self._numbers[self._salts[slot]] for slot in salted]
        # One upload holds three rows: where each request starts among the marked tokens, where its
        # slot starts in the flattened history, and its mark.
        table = np.array([[0, *ends], [*salted, 0], [*numbers, 0]], dtype=np.int64)
        table[1] *= history.shape[1]
        table[2] = self.marks.of(table[2])
        starts, slot_offsets, marks = async_tensor_h2d(table, history.device)
        request, column = spread(starts, int(ends[-1]))
        places = slot_offsets[request] + column  # [marked tokens]
        return self.marks.applied(history.view(-1), places, marks[request])
