"""Every body of verification gives the tokens of vLLM's own kernels, draw for draw."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import triton.language as tl
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch
from vllm.v1.worker.gpu.sample.gumbel import apply_temperature, gumbel_sample
from vllm.v1.worker.gpu.sample.min_p import apply_min_p
from vllm.v1.worker.gpu.spec_decode import rejection_sampler_utils

from tests.support.releases import HAS_DRAFT_SCALE
from tests.support.verification import BODIES, DEVICE, delivered, moved, random_batch
from vllm_ascend_spec.ascend.ops.verify import Rule

pytestmark = [pytest.mark.parity, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@pytest.fixture(autouse=True)
def log1p_for_the_interpreter(monkeypatch):
    """Upstream takes log1p from CUDA's library, which Triton's interpreter cannot call."""
    if DEVICE.type == "cpu":
        library = SimpleNamespace(log1p=lambda x: tl.log(1 + x))
        monkeypatch.setattr(rejection_sampler_utils, "tldevice", library)


def upstream(rows, sampling):
    sizes = rows.end_rows - rows.first_rows
    slots = rows.slots.repeat_interleave(sizes)
    steps = torch.arange(len(slots), device=DEVICE) - rows.first_rows.repeat_interleave(sizes)
    logits = rows.logits.clone()
    apply_temperature(logits, slots, sampling.temperature)
    apply_min_p(logits, slots, sampling.min_p)
    logits = apply_top_k_top_p_pytorch(logits, sampling.top_k[slots], sampling.top_p[slots])
    random = (sampling.temperature, sampling.seeds)
    if sampling.rule is not Rule.MATCH:
        cache = SimpleNamespace(values=sampling.draft_logits, row_mapping=None)
        scaled = {"draft_temperature": sampling.draft_temperature} if HAS_DRAFT_SCALE else {}
        return delivered(
            rejection_sampler_utils.rejection_sample(
                logits,
                None if cache.values is None else cache,
                rows.inputs,
                torch.cat([rows.first_rows, rows.end_rows[-1:]]),
                rows.positions,
                rows.slots,
                slots,
                steps.int(),
                *random,
                rows.width - 1,
                use_block_verification=sampling.rule is Rule.BLOCK,
                **scaled,
            )
        )
    # Matching promises plain decoding's draws, for as long as the drafts equal them.
    draws = gumbel_sample(logits, slots, *random, rows.positions, False, False).tolist()
    replies = []
    for first, end in zip(rows.first_rows.tolist(), rows.end_rows.tolist(), strict=True):
        last = next(r for r in range(first, end) if r + 1 == end or rows.inputs[r + 1] != draws[r])
        replies.append(draws[first : last + 1])
    return replies


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("full_drafts", [False, True])
@pytest.mark.parametrize("rule", Rule, ids=lambda rule: rule.name)
def test_every_body_gives_upstreams_tokens(rule, full_drafts, seed):
    rows, sampling = random_batch(seed, rule, full_drafts)
    sampling.seeded.zero_()
    if not HAS_DRAFT_SCALE:
        sampling = replace(sampling, draft_temperature=None)
    wanted = upstream(*moved(DEVICE, rows, sampling))
    for name, body in BODIES.items():
        assert delivered(body(rows, sampling)) == wanted, name
