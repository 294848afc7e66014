"""Verification in plain torch operators: the definition, and the fallback on an NPU."""

import torch
from torch import Tensor
from vllm.utils.math_utils import cdiv

from vllm_ascend_spec.ascend.ops import workspace
from vllm_ascend_spec.ascend.ops.operators.top_k_top_p import keep_top_
from vllm_ascend_spec.ascend.ops.verify.batch import Rows, Rule, Sampling, VerifyOutput
from vllm_ascend_spec.ascend.ops.verify.grid import Grid
from vllm_ascend_spec.ascend.ops.verify.noise import acceptance_uniform, gumbel_noise
from vllm_ascend_spec.speculation.tensors import leading_count, take

_GREEDY_THRIFT = 4  # greedy work keeps so many times fewer temporaries


def verify(rows: Rows, sampling: Sampling) -> VerifyOutput:
    vocab = rows.logits.shape[1]
    logits_a_row = vocab if sampling.any_sampled else cdiv(vocab, _GREEDY_THRIFT)
    parts = workspace.ragged_parts(rows.most_rows().tolist(), logits_a_row)
    return VerifyOutput.joined([_verify(rows.of_requests(part), sampling) for part in parts])


def _without_nan(fresh: Tensor) -> Tensor:
    return fresh.nan_to_num_(nan=-torch.inf, posinf=torch.inf, neginf=-torch.inf)


def _verify(rows: Rows, sampling: Sampling) -> VerifyOutput:
    # What spans the vocabulary is [held, vocab], and the rest [requests, width].
    grid, steps = Grid(rows), torch.arange(rows.width, device=rows.slots.device)
    last_row = rows.end_rows[:, None] - 1
    row = torch.minimum(rows.first_rows[:, None] + steps, last_row)
    drafts = torch.where(row < last_row, rows.inputs[torch.minimum(row + 1, last_row)], -1).long()
    logits = _without_nan(take(rows.logits, grid.held(row)))
    peak, picks = map(grid.spread, logits.max(dim=-1))
    usable = peak.abs() < torch.inf
    judged = steps < leading_count((drafts >= 0) & usable)[:, None]

    if sampling.any_sampled:
        temperature = sampling.temperature[rows.slots, None]
        sampled, slots = (temperature > 0) & usable, grid.held(rows.slots[:, None])
        scale = grid.held(torch.where(temperature > 0, temperature, 1.0))[:, None]
        scores = logits.float().masked_fill_(grid.held(~usable)[:, None], 0).div_(scale)
        scores = _filter(scores, slots, sampling)
        seeds, positions = sampling.seeds[rows.slots, None], rows.positions[row]
        noisy = gumbel_noise(grid.held(seeds), grid.held(positions), scores.shape[1]).add_(scores)
        argmax, picks = picks, torch.where(sampled, grid.spread(noisy.argmax(dim=-1)), picks)
    accepted = leading_count(judged & (picks == drafts))

    if sampling.any_sampled and sampling.rule is not Rule.MATCH and rows.width > 1:
        log_p, index = scores.log_softmax(dim=-1), grid.held(drafts)[:, None]
        if sampling.draft_logits is None:
            tokens = torch.arange(scores.shape[1], device=index.device)
            log_q = torch.where(tokens == index, 0.0, -torch.inf)
        else:
            step = grid.held(steps.clamp(max=sampling.draft_logits.shape[1] - 1))
            log_q = _without_nan(sampling.draft_logits[slots, step]).float().div_(scale)
            log_q = log_q.log_softmax(dim=-1)
        index = index.clamp(min=0)
        ratios = grid.spread(_without_nan(log_p.gather(1, index) - log_q.gather(1, index)).view(-1))
        if sampling.rule is Rule.RATIO:
            by_chance = leading_count(
                judged & (ratios > acceptance_uniform(seeds, positions).log())
            )
            log_weight = torch.zeros_like(ratios)
        else:
            by_chance, log_weight = _by_block(grid, log_p, log_q, ratios, judged, seeds, positions)
        # The residual max(weight * p - q, 0), as a share of p.
        excess = 1 - (log_q - log_p).sub_(grid.held(log_weight)[:, None]).exp_()
        noisy += torch.where(excess > 0, excess.log(), -torch.inf)
        best, redrawn = map(grid.spread, noisy.max(dim=-1))
        redrawn = torch.where(best != -torch.inf, redrawn, argmax)
        uses_rule = (temperature > 0) & ~sampling.seeded[rows.slots, None]
        accepted = torch.where(uses_rule[:, 0], by_chance, accepted)
        picks = torch.where(uses_rule & judged, redrawn, picks)

    last = accepted[:, None]
    tokens = torch.where(steps < last, drafts, torch.where(steps == last, picks, -1))
    unusable = (~usable).int().gather(1, last)[:, 0]
    return VerifyOutput(tokens, (accepted + 1).int(), unusable, rows.end_rows - rows.first_rows)


def _filter(scores: Tensor, slots: Tensor, sampling: Sampling) -> Tensor:
    if not sampling.any_filtered:
        return scores
    floor = scores.amax(dim=-1, keepdim=True) + sampling.min_p[slots, None].log()
    scores.masked_fill_(scores < floor, -torch.inf)
    return keep_top_(scores, sampling.top_p[slots], sampling.top_k[slots])


def _by_block(
    grid: Grid,
    log_p: Tensor,
    log_q: Tensor,
    ratios: Tensor,
    judged: Tensor,
    seeds: Tensor,
    positions: Tensor,
) -> tuple[Tensor, Tensor]:
    """Each prefix of the drafts takes its own test, and the longest that passes is accepted."""
    running = [torch.zeros_like(ratios[:, 0])]
    for ratio in ratios.unbind(1)[:-1]:
        running.append(_without_nan(running[-1] + ratio).clamp(max=0))
    log_weight = torch.stack(running, dim=1)  # of the prefix before each row
    weight = log_weight.exp()
    residual = _without_nan(log_p.exp().mul_(grid.held(weight)[:, None]).sub_(log_q.exp()))
    excess = grid.spread(residual.clamp_(min=0).sum(dim=-1))
    total = excess + 1 - weight
    threshold = torch.where(judged, torch.where(total > 0, excess / total, 1.0), weight)
    steps = torch.arange(ratios.shape[1], device=ratios.device)
    uniform = acceptance_uniform(seeds ^ (steps * 2**32), positions)
    passes = judged & (uniform <= threshold.roll(-1, dims=1))
    return (passes * (steps + 1)).amax(dim=1), log_weight
