"""Verification in plain torch operators: the definition, and the torch fallback on an NPU."""

import torch
from torch import Tensor
from vllm.utils.math_utils import cdiv

from vllm_ascend_spec.ascend.ops import workspace
from vllm_ascend_spec.ascend.ops.operators.top_k_top_p import keep_top_
from vllm_ascend_spec.ascend.ops.verify.batch import Rows, Rule, Sampling, VerifyOutput
from vllm_ascend_spec.ascend.ops.verify.grid import Grid
from vllm_ascend_spec.ascend.ops.verify.noise import acceptance_uniform, gumbel_noise
from vllm_ascend_spec.speculation.tensors import leading_count, take

# Greedy verification needs this many times less temporary memory than sampling does.
_GREEDY_MEMORY_DIVISOR = 4


def verify(rows: Rows, sampling: Sampling) -> VerifyOutput:
    """Verifies the batch in parts whose temporaries fit the reserved workspace."""
    vocab = rows.logits.shape[1]
    logits_per_row = vocab if sampling.any_sampled else cdiv(vocab, _GREEDY_MEMORY_DIVISOR)
    parts = workspace.ragged_parts(rows.most_rows().tolist(), logits_per_row)
    return VerifyOutput.joined([_verify(rows.of_requests(part), sampling) for part in parts])


def _without_nan(fresh: Tensor) -> Tensor:
    """Replaces NaN by -inf in place, so no one else may hold `fresh`."""
    return fresh.nan_to_num_(nan=-torch.inf, posinf=torch.inf, neginf=-torch.inf)


def _verify(rows: Rows, sampling: Sampling) -> VerifyOutput:
    # Tensors that span the vocabulary are [held, vocab], and most others are [requests, width].
    grid = Grid(rows)
    steps = torch.arange(rows.width, device=rows.slots.device)
    last_row = rows.end_rows[:, None] - 1
    row = torch.minimum(rows.first_rows[:, None] + steps, last_row)
    draft_tokens = torch.where(
        row < last_row, rows.inputs[torch.minimum(row + 1, last_row)], -1
    ).long()
    logits = _without_nan(take(rows.logits, grid.held(row)))
    peak, chosen = map(grid.spread, logits.max(dim=-1))
    usable = peak.abs() < torch.inf
    # A request's draft tokens end at the first one that is missing or whose row is unusable.
    has_draft = steps < leading_count((draft_tokens >= 0) & usable)[:, None]

    # Rule.MATCH: choose each row's token as plain decoding would, by argmax or by Gumbel-max, and
    # accept draft tokens for as long as they equal it.
    if sampling.any_sampled:
        temperature = sampling.temperature[rows.slots, None]
        sampled = (temperature > 0) & usable
        slots = grid.held(rows.slots[:, None])
        scale = grid.held(torch.where(temperature > 0, temperature, 1.0))[:, None]
        scores = logits.float().masked_fill_(grid.held(~usable)[:, None], 0).div_(scale)
        scores = _filter(scores, slots, sampling)
        seeds = sampling.seeds[rows.slots, None]
        positions = rows.positions[row]
        noisy = gumbel_noise(grid.held(seeds), grid.held(positions), scores.shape[1]).add_(scores)
        argmax = chosen
        chosen = torch.where(sampled, grid.spread(noisy.argmax(dim=-1)), chosen)
    accepted = leading_count(has_draft & (chosen == draft_tokens))

    # Rule.RATIO and Rule.BLOCK replace that result for the sampled requests that have no seed.
    if sampling.any_sampled and sampling.rule is not Rule.MATCH and rows.width > 1:
        log_p = scores.log_softmax(dim=-1)
        index = grid.held(draft_tokens)[:, None]
        if sampling.draft_logits is None:
            tokens = torch.arange(scores.shape[1], device=index.device)
            log_q = torch.where(tokens == index, 0.0, -torch.inf)
        else:
            step = grid.held(steps.clamp(max=sampling.draft_logits.shape[1] - 1))
            draft_scale = scale
            if sampling.draft_temperature is not None:
                draft_scale = sampling.draft_temperature[slots, None]
                draft_scale = torch.where(draft_scale > 0, draft_scale, 1.0)
            log_q = _without_nan(sampling.draft_logits[slots, step]).float().div_(draft_scale)
            log_q = log_q.log_softmax(dim=-1)
        index = index.clamp(min=0)
        log_ratios = grid.spread(
            _without_nan(log_p.gather(1, index) - log_q.gather(1, index)).view(-1)
        )
        if sampling.rule is Rule.RATIO:
            accepted_by_rule = leading_count(
                has_draft & (log_ratios > acceptance_uniform(seeds, positions).log())
            )
            log_weight = torch.zeros_like(log_ratios)
        else:
            accepted_by_rule, log_weight = _by_block(
                grid, log_p, log_q, log_ratios, has_draft, seeds, positions
            )
        # After a rejection, the token is drawn from the residual max(weight * p - q, 0). Adding the
        # log of the residual's share of p turns the noisy scores into that draw.
        share = 1 - (log_q - log_p).sub_(grid.held(log_weight)[:, None]).exp_()
        noisy += torch.where(share > 0, share.log(), -torch.inf)
        best, redrawn = map(grid.spread, noisy.max(dim=-1))
        redrawn = torch.where(best != -torch.inf, redrawn, argmax)
        uses_rule = (temperature > 0) & ~sampling.seeded[rows.slots, None]
        accepted = torch.where(uses_rule[:, 0], accepted_by_rule, accepted)
        chosen = torch.where(uses_rule & has_draft, redrawn, chosen)

    last = accepted[:, None]
    tokens = torch.where(steps < last, draft_tokens, torch.where(steps == last, chosen, -1))
    unusable = (~usable).int().gather(1, last)[:, 0]
    return VerifyOutput(tokens, (accepted + 1).int(), unusable, rows.end_rows - rows.first_rows)


def _filter(scores: Tensor, slots: Tensor, sampling: Sampling) -> Tensor:
    """Applies min-p, top-k and top-p in place, in that order."""
    if not sampling.any_filtered:
        return scores
    floor = scores.amax(dim=-1, keepdim=True) + sampling.min_p[slots, None].log()
    scores.masked_fill_(scores < floor, -torch.inf)
    return keep_top_(scores, sampling.top_p[slots], sampling.top_k[slots])


def sorted_cutoffs(rows: Rows, sampling: Sampling) -> Tensor:
    """Returns [requests, width] in float32: a logit below which the filters keep no token."""
    parts = workspace.ragged_parts(rows.most_rows().tolist(), rows.logits.shape[1])
    return torch.cat([_sorted_cutoffs(rows.of_requests(part), sampling) for part in parts])


def _sorted_cutoffs(rows: Rows, sampling: Sampling) -> Tensor:
    grid = Grid(rows)
    steps = torch.arange(rows.width, device=rows.slots.device)
    row = torch.minimum(rows.first_rows[:, None] + steps, rows.end_rows[:, None] - 1)
    logits = _without_nan(take(rows.logits, grid.held(row))).float()
    slots = grid.held(rows.slots[:, None])
    temperature = sampling.temperature[slots, None]
    is_left_alone = (temperature == 0) | ~(logits.amax(dim=-1, keepdim=True).abs() < torch.inf)
    scores = (logits / temperature).masked_fill_(is_left_alone, 0)
    is_dropped = _filter(scores, slots, sampling) == -torch.inf
    return grid.spread(logits.masked_fill_(is_dropped, torch.inf).amin(dim=-1))


def _by_block(
    grid: Grid,
    log_p: Tensor,  # [held, vocab]
    log_q: Tensor,  # [held, vocab]
    log_ratios: Tensor,  # [requests, width]; log(p / q) of each draft token
    has_draft: Tensor,  # [requests, width]
    seeds: Tensor,  # [requests, 1]
    positions: Tensor,  # [requests, width]
) -> tuple[Tensor, Tensor]:
    """Block verification: tests each prefix of the draft, and accepts the longest that passes.

    Returns the number of accepted draft tokens, [requests], and the log weight of the prefix before
    each row, [requests, width].
    """
    running = [torch.zeros_like(log_ratios[:, 0])]
    for log_ratio in log_ratios.unbind(1)[:-1]:
        running.append(_without_nan(running[-1] + log_ratio).clamp(max=0))
    log_weight = torch.stack(running, dim=1)
    weight = log_weight.exp()
    residual = _without_nan(log_p.exp().mul_(grid.held(weight)[:, None]).sub_(log_q.exp()))
    excess = grid.spread(residual.clamp_(min=0).sum(dim=-1))
    total = excess + 1 - weight
    threshold = torch.where(has_draft, torch.where(total > 0, excess / total, 1.0), weight)
    steps = torch.arange(log_ratios.shape[1], device=log_ratios.device)
    uniform = acceptance_uniform(seeds ^ (steps * 2**32), positions)
    passes = has_draft & (uniform <= threshold.roll(-1, dims=1))
    return (passes * (steps + 1)).amax(dim=1), log_weight
