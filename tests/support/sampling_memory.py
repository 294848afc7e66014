"""Peak memory of each sampling feature at Qwen3-8B's sizes, on meta tensors.

`python -m tests.support.sampling_memory K` prints bytes, the logits included.
"""

import json
import sys
import weakref
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vllm import SamplingParams
from vllm.platforms import current_platform
from vllm.v1.worker.gpu.input_batch import InputBatch, InputBuffers
from vllm.v1.worker.gpu.sample import prompt_logprob
from vllm.v1.worker.gpu.sample.sampler import Sampler
from vllm.v1.worker.gpu.states import RequestState

from vllm_ascend_spec.ascend.ops import choice
from vllm_ascend_spec.ascend.ops.fallbacks import logits, table
from vllm_ascend_spec.ascend.ops.operators.top_k_top_p import top_k_top_p
from vllm_ascend_spec.ascend.sampler import Edits, FusedSampler, SamplingMode

REQUESTS, VOCAB, CONTEXT, STEP_TOKENS = 256, 151_936, 40_960, 8192
META = torch.device("meta")
FILTERS = {"temperature": 0.7, "top_p": 0.9, "min_p": 0.05}
EDITS = {
    "penalties": {"presence_penalty": 1, "frequency_penalty": 1, "repetition_penalty": 1.1},
    "logit_bias": {"logit_bias": dict.fromkeys(range(1024), 1.0)},
    "allowed_token_ids": {"allowed_token_ids": list(range(1024))},
    "min_tokens": {"min_tokens": 9, "stop_token_ids": list(range(128))},
    "bad_words": {"bad_words": ["128 of 8 tokens"]},
    "thinking_token_budget": {"thinking_token_budget": 5},
}
EVERYTHING = FILTERS | {"logprobs": 20} | {k: v for own in EDITS.values() for k, v in own.items()}
SAMPLED_DRAFTS = {"draft_sample_method": "probabilistic"}
# Name -> each request's parameters, and the engine's.
FEATURES = {
    "greedy": ({"temperature": 0}, {}),
    "sampled": ({}, {}),
    "top_k": ({"top_k": 50}, {}),
    "top_p and min_p": (FILTERS, {}),
    **{name: (own, {}) for name, own in EDITS.items()},
    "logprobs": ({"logprobs": 20}, {}),
    "everything": (EVERYTHING, {"logprobs_mode": "processed_logprobs", "compute_nans": True}),
    "everything, sampled drafts": (EVERYTHING, SAMPLED_DRAFTS),
    "everything, block rule": (EVERYTHING, SAMPLED_DRAFTS | {"rejection_sample_method": "block"}),
}


class Peak(TorchDispatchMode):
    """The most bytes that tensors made inside it hold at one time."""

    def __init__(self):
        super().__init__()
        self.alive, self.now, self.bytes = weakref.WeakSet(), 0, 0
        self.total = 0  # of all that were made

    def _free(self, size):
        self.now -= size

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given = [t.untyped_storage() for t in tree_leaves((args, kwargs)) if torch.is_tensor(t)]
        for tensor in tree_leaves(result):
            if torch.is_tensor(tensor) and tensor.is_meta:
                storage = tensor.untyped_storage()
                if storage not in self.alive and not any(storage is old for old in given):
                    self.alive.add(storage)
                    self.now += storage.nbytes()
                    self.total += storage.nbytes()
                    weakref.finalize(storage, self._free, storage.nbytes())
        self.bytes = max(self.bytes, self.now)
        return result


def make_sampler(k, logprobs_mode="raw_logprobs", compute_nans=False, **spec):
    markers = ("reasoning_start", "reasoning_end", "natural_reasoning_end")
    rules = {"rejection_sample_method": "standard", "draft_sample_method": "greedy"}
    config = SimpleNamespace(
        model_config=SimpleNamespace(max_model_len=CONTEXT, max_logprobs=20, masked_token_ids=None),
        speculative_config=SimpleNamespace(**rules | spec),
        reasoning_config=SimpleNamespace(**{f"{name}_token_ids": [1, 2, 3] for name in markers}),
    )
    states = RequestState(REQUESTS, CONTEXT, STEP_TOKENS, k, VOCAB, META)
    states.prefill_len.np[:] = CONTEXT - 100
    theirs = Sampler(config, REQUESTS, VOCAB, META, states, logprobs_mode, k + 1)
    sampler = FusedSampler(config, theirs)
    sampler.compute_nans = compute_nans
    return sampler, spec and SimpleNamespace(values=rows_of_logits(REQUESTS, k))


def rows_of_logits(*shape):
    return torch.empty(*shape, VOCAB, dtype=torch.bfloat16, device=META)


def full_batch(k):
    rows, buffers = REQUESTS * (k + 1), InputBuffers(REQUESTS, STEP_TOKENS, META)
    by_row = torch.empty(rows, dtype=torch.int64, device=META)
    return replace(
        InputBatch.make_dummy(REQUESTS, rows, buffers),
        num_draft_tokens=REQUESTS * k,
        expanded_idx_mapping=by_row,
        expanded_local_pos=by_row.int(),
        logits_indices=by_row,
        cu_num_logits_np=np.arange(0, rows + 1, k + 1, dtype=np.int32),
    )


def peak_of(work):
    with Peak() as peak:
        work()
    return peak.bytes


def feature_peak(k, own, engine):
    (sampler, drafts), batch = make_sampler(k, **engine), full_batch(k)
    params = SamplingParams(**own)
    params._bad_words_token_ids = [[7] * 8] * 128 if params.bad_words else None

    def admit_and_sample():
        for slot in range(REQUESTS):
            sampler.add_request(slot, params)
        sampler.apply_staged_writes()
        sampler(rows_of_logits(REQUESTS * (k + 1)), batch, drafts or None)

    return peak_of(admit_and_sample)


def grammar_peak(k):
    rows, batch = REQUESTS * (k + 1), full_batch(k)
    masks = torch.empty(rows, VOCAB // 32, dtype=torch.int32, device=META)
    given = (VOCAB, batch.expanded_local_pos, batch.cu_num_logits, masks, VOCAB // 32, VOCAB, k + 1)
    return peak_of(lambda: logits.apply_grammar_bitmask[None](rows_of_logits(rows), *given))


def graph_peak(k):
    (sampler, _), batch = make_sampler(k), full_batch(k)
    given = (batch, None, Edits.ALL, SamplingMode.FILTERED)
    return peak_of(lambda: sampler.sample_in_graph(rows_of_logits(REQUESTS * (k + 1)), *given))


def prompt_logprobs_peak():
    tokens = torch.empty(STEP_TOKENS, dtype=torch.int64, device=META)
    compute = prompt_logprob.compute_prompt_logprobs_with_chunking
    return peak_of(lambda: compute(tokens, tokens, lambda rows: rows_of_logits(len(rows)), 20))


def measure(k):
    type(current_platform).device_type = META.type  # where vLLM keeps its small tables
    table.register(choice.Kernels.TORCH)
    top_k_top_p.body = top_k_top_p.formula  # whose temporaries can be seen
    sampler, _ = make_sampler(k)
    rows = sampler.most_rows(STEP_TOKENS)
    peaks = {name: partial(feature_peak, k, *feature) for name, feature in FEATURES.items()}
    peaks |= {"grammar": partial(grammar_peak, k), "prompt_logprobs": prompt_logprobs_peak}
    peaks["edits in a graph"] = partial(graph_peak, k)
    return {
        "logits": rows_of_logits(REQUESTS * (k + 1)).nbytes,
        "reserved": peak_of(lambda: sampler.dummy_run(rows_of_logits(rows), None)),
        "needed": {name: peak() for name, peak in peaks.items()},
    }


if __name__ == "__main__":
    print(json.dumps(measure(int(sys.argv[1])), indent=2))
