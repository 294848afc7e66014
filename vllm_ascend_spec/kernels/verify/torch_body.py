"""Verification in plain torch operators: the definition, and the fallback on an NPU."""

import torch
from torch import Tensor
from vllm.utils.math_utils import cdiv

from vllm_ascend_spec.kernels import workspace
from vllm_ascend_spec.kernels.rows import leading_count, take
from vllm_ascend_spec.kernels.verify.batch import Rows, Rule, Sampling, Verdict
from vllm_ascend_spec.kernels.verify.noise import acceptance_uniform, gumbel_noise
from vllm_ascend_spec.operators.limits import LARGEST_TOP_K
from vllm_ascend_spec.operators.top_k_top_p import top_k_top_p

_GREEDY_THRIFT = 4  # greedy work keeps so many times fewer temporaries


def verify(rows: Rows, sampling: Sampling) -> Verdict:
    logits_each = rows.width * rows.logits.shape[1]
    logits_each = logits_each if sampling.any_sampled else cdiv(logits_each, _GREEDY_THRIFT)
    parts = workspace.parts(len(rows.slots), logits_each)
    return Verdict.joined([_verify(rows.of_requests(part), sampling) for part in parts])


def _without_nan(logits: Tensor) -> Tensor:
    return logits.nan_to_num(nan=-torch.inf, posinf=torch.inf, neginf=-torch.inf)


def _verify(rows: Rows, sampling: Sampling) -> Verdict:
    # Everything below is [requests, width], or that by the vocabulary.
    steps = torch.arange(rows.width, device=rows.slots.device)
    last_row = rows.end_rows[:, None] - 1
    row = torch.minimum(rows.first_rows[:, None] + steps, last_row)
    drafts = torch.where(row < last_row, rows.inputs[torch.minimum(row + 1, last_row)], -1).long()
    logits = _without_nan(take(rows.logits, row))
    peak, picks = logits.max(dim=-1)
    usable = peak.abs() < torch.inf
    judged = steps < leading_count((drafts >= 0) & usable)[:, None]

    if sampling.any_sampled:
        temperature = sampling.temperature[rows.slots, None]
        sampled = (temperature > 0) & usable
        scale = torch.where(temperature > 0, temperature, 1.0)[..., None]
        scores = logits.float().masked_fill(~usable[..., None], 0)
        scores = _filter(scores / scale, rows.slots, sampling)
        seeds, positions = sampling.seeds[rows.slots, None], rows.positions[row]
        noisy = scores + gumbel_noise(seeds, positions, scores.shape[-1])
        argmax, picks = picks, torch.where(sampled, noisy.argmax(dim=-1), picks)
    accepted = leading_count(judged & (picks == drafts))

    if sampling.any_sampled and sampling.rule is not Rule.MATCH:
        log_p = scores.log_softmax(dim=-1)
        log_q = _draft_log_probabilities(rows, sampling, drafts, scale)
        judge = _by_ratio if sampling.rule is Rule.RATIO else _by_block
        by_chance, log_weight = judge(log_p, log_q, drafts, judged, seeds, positions)
        # The residual max(weight * p - q, 0), as a share of p.
        excess = 1 - (log_q - log_p - log_weight[..., None]).exp()
        best, redrawn = (noisy + torch.where(excess > 0, excess.log(), -torch.inf)).max(dim=-1)
        redrawn = torch.where(best != -torch.inf, redrawn, argmax)
        uses_rule = (temperature > 0) & ~sampling.seeded[rows.slots, None]
        accepted = torch.where(uses_rule[:, 0], by_chance, accepted)
        picks = torch.where(uses_rule & judged, redrawn, picks)

    last = accepted[:, None]
    tokens = torch.where(steps < last, drafts, torch.where(steps == last, picks, -1))
    unusable = (~usable).int().gather(1, last)[:, 0]
    return Verdict(tokens, (accepted + 1).int(), unusable, rows.end_rows - rows.first_rows)


def _filter(scores: Tensor, slots: Tensor, sampling: Sampling) -> Tensor:
    if not sampling.any_filtered:
        return scores
    floor = scores.amax(dim=-1, keepdim=True) + sampling.min_p[slots, None, None].log()
    scores = scores.masked_fill(scores < floor, -torch.inf)
    top_p, top_k = (
        setting[slots, None].expand(scores.shape[:2]).flatten()
        for setting in (sampling.top_p, sampling.top_k)
    )
    fits = sampling.largest_top_k is not None and sampling.largest_top_k <= LARGEST_TOP_K
    body = top_k_top_p if fits else top_k_top_p.formula
    return body(scores.flatten(0, 1), top_p, top_k).view_as(scores)


def _draft_log_probabilities(
    rows: Rows, sampling: Sampling, drafts: Tensor, scale: Tensor
) -> Tensor:
    if sampling.draft_logits is None:
        tokens = torch.arange(rows.logits.shape[1], device=drafts.device)
        return torch.where(tokens == drafts[..., None], 0.0, -torch.inf)
    steps = torch.arange(rows.width, device=drafts.device)
    steps = steps.clamp(max=sampling.draft_logits.shape[1] - 1)
    logits = _without_nan(
        sampling.draft_logits[torch.broadcast_tensors(rows.slots[:, None], steps)]
    )
    return (logits.float() / scale).log_softmax(dim=-1)


def _log_ratio(log_p: Tensor, log_q: Tensor, drafts: Tensor) -> Tensor:
    index = drafts.clamp(min=0)[..., None]
    return _without_nan(log_p.gather(-1, index) - log_q.gather(-1, index))[..., 0]


def _by_ratio(
    log_p: Tensor, log_q: Tensor, drafts: Tensor, judged: Tensor, seeds: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor]:
    passes = _log_ratio(log_p, log_q, drafts) > acceptance_uniform(seeds, positions).log()
    return leading_count(judged & passes), torch.zeros_like(log_p[..., 0])


def _by_block(
    log_p: Tensor, log_q: Tensor, drafts: Tensor, judged: Tensor, seeds: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor]:
    """Each prefix of the drafts takes its own test, and the longest that passes is accepted."""
    ratios = _log_ratio(log_p, log_q, drafts)
    running = [torch.zeros_like(ratios[:, 0])]
    for ratio in ratios.unbind(1)[:-1]:
        running.append(_without_nan(running[-1] + ratio).clamp(max=0))
    log_weight = torch.stack(running, dim=1)  # of the prefix before each row
    weight = log_weight.exp()
    excess = _without_nan(weight[..., None] * log_p.exp() - log_q.exp()).clamp(min=0).sum(dim=-1)
    total = excess + 1 - weight
    threshold = torch.where(judged, torch.where(total > 0, excess / total, 1.0), weight)
    steps = torch.arange(drafts.shape[1], device=drafts.device)
    uniform = acceptance_uniform(seeds ^ (steps * 2**32), positions)
    passes = judged & (uniform <= threshold.roll(-1, dims=1))
    return (passes * (steps + 1)).amax(dim=1), log_weight
