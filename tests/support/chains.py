"""A target and a drafter of three tokens, whose joint distributions can be written out."""

import torch

# The next token's probabilities after each token. The drafter prefers what the target avoids.
TARGET = torch.tensor([[0.5, 0.3, 0.2], [0.25, 0.2, 0.55], [0.31, 0.49, 0.2]])
DRAFTER = (1 / TARGET) / (1 / TARGET).sum(dim=1, keepdim=True)
