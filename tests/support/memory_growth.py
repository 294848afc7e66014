"""The bytes that a feature allocates at two sizes, on meta tensors, at k = 15.

A small vocabulary and no work in parts, so that nothing hides how it grows.
`python -m tests.support.memory_growth` prints them.
"""

import json

import torch
from vllm import SamplingParams
from vllm.platforms import current_platform
from vllm.v1.worker.gpu.buffer_utils import StagedWriteTensor

from tests.support import sampling_memory as sizes
from vllm_ascend_spec.ascend.ops import choice, workspace
from vllm_ascend_spec.ascend.ops.fallbacks import table

K, PREFIX = 15, 8192
PENALTY, BIAS = {"presence_penalty": 1}, {"logit_bias": {1: 1}}


def sampling(*groups):
    """Each group is a number of requests, their parameters, and their number of bad words."""
    sizes.REQUESTS = sum(count for count, _, _ in groups)
    sizes.STEP_TOKENS = sizes.REQUESTS * (K + 1)
    (sampler, _), batch, slot = sizes.make_sampler(K), sizes.full_batch(K), 0
    for count, own, words in groups:
        params = SamplingParams(temperature=0, **own)
        params._bad_words_token_ids = [[7] * 8] * words
        for _ in range(count):
            sampler.add_request(slot, params)
            slot += 1
    sampler.apply_staged_writes()
    logits = sizes.rows_of_logits(sizes.STEP_TOKENS)
    with sizes.Peak() as peak:
        sampler(logits, batch)
    return peak.total


def admitting(requests):
    history = StagedWriteTensor((requests, PREFIX), dtype=torch.int32, device=sizes.META)
    for slot in range(requests):
        history.stage_write(slot, 0, [0] * PREFIX)
    with sizes.Peak() as peak:
        history.apply_write()
    return peak.total


def measure():
    type(current_platform).device_type = sizes.META.type
    table.register(choice.Kernels.TORCH)
    sizes.VOCAB, sizes.CONTEXT, workspace.LOGITS_AT_ONCE = 512, 512, 2**62

    def for_one_with_bad_words(neighbours):
        return sampling((neighbours, BIAS, 0), (1, BIAS, 60)) - sampling((neighbours + 1, BIAS, 0))

    return {
        # vLLM rounds its staging buffer up to a power of two, which 510 requests nearly fill.
        "requests on one prefix": [admitting(count) for count in (51, 510)],
        "requests with bad words": [sampling((count, {}, 60)) for count in (256, 2560)],
        "requests with a penalty": [sampling((count, PENALTY, 0)) for count in (256, 2560)],
        "bad words of a request": [sampling((256, {}, words)) for words in (12, 120)],
        "neighbours of bad words": [for_one_with_bad_words(count) for count in (128, 1280)],
    }


if __name__ == "__main__":
    print(json.dumps(measure()))
