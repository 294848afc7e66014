"""A target and a drafter of three tokens, whose joint distributions can be written out."""

import itertools

import torch
from scipy.stats import chisquare

from tests.support import checkpoints, counting, mtp

# The next token's probabilities after each token. The drafter prefers what the target avoids.
TARGET = torch.tensor([[0.5, 0.3, 0.2], [0.25, 0.2, 0.55], [0.31, 0.49, 0.2]])
DRAFTER = (1 / TARGET) / (1 / TARGET).sum(dim=1, keepdim=True)
THREE, START = torch.tensor([40, 70, 100]), 7


def model(folder, transitions):
    """A model whose next token depends on the last alone. After START comes the first of THREE."""
    scores = torch.full((counting.SIZE, counting.SIZE), -40.0)
    scores[THREE[:, None], THREE], scores[START, THREE[0]] = transitions.log(), 0
    config, weights = checkpoints.read(counting.target())
    weights = {n: w for n, w in weights.items() if "layers" not in n or "layers.0." in n}
    weights["model.layers.0.mlp.down_proj.weight"].zero_()
    folder.mkdir()
    weights["lm_head.weight"] = scores.T
    mtp.save(folder, config | {"num_hidden_layers": 1}, weights, counting.target())
    return str(folder)


def p_value(tokens, transitions=TARGET):
    """Tests [replies, 3] of the tokens after token 0 against the chain's joint distribution."""
    step = transitions.double()
    outcomes = itertools.product(range(3), repeat=3)
    expected = torch.stack([step[0, a] * step[a, b] * step[b, c] for a, b, c in outcomes])
    seen = torch.bincount(tokens @ torch.tensor([9, 3, 1]), minlength=27)
    if seen[expected == 0].any():
        return 0.0
    expected *= len(tokens) / expected.sum()
    # The statistic needs about five replies in a cell, so the rarer outcomes share one.
    cells = torch.arange(1, 28) * (expected >= 5)
    seen, expected = (torch.bincount(cells, counts.double()) for counts in (seen, expected))
    return chisquare(seen[expected > 0], expected[expected > 0]).pvalue
