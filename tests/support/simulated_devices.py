"""What a step takes, in milliseconds, on devices that are made up. Nothing here was measured.

No formula has the form that the tuner fits: rows come in tiles, memory's limit goes smoothly over
into arithmetic's, and launches overlap the device's work.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple


class Drafter(NamedTuple):
    """One pass."""

    weights: float  # as a share of the target's
    keys: float  # likewise, of its KV cache
    launches: float  # when eager, likewise


DRAFTERS = {
    "draft_model": Drafter(0.12, 0.78, 0.78),  # Qwen3-0.6B beside Qwen3-8B
    "eagle3": Drafter(0.05, 0.03, 0.06),
    "ngram": Drafter(0.02, 0.0, 0.04),
}


@dataclass(frozen=True)
class Device:
    kind: str
    read: float  # the target's weights
    row: float  # of arithmetic
    tile: int  # rows
    key: float
    eager_launches: float  # the host's time for the target
    graph_launch: float
    executor: str = "uni"
    asynchronous: bool = True

    def forward(self, rows, keys):
        arithmetic = self.row * self.tile * math.ceil(rows / self.tile)
        small_rows = 1 + 0.015 * math.log2(rows)
        return (self.read**3 + arithmetic**3) ** (1 / 3) * small_rows + self.key * keys

    def draft_pass(self, drafter, rows, keys):
        return drafter.weights * self.forward(rows, 0) + drafter.keys * self.key * keys


# Qwen3-8B on a 910B3: 16 GB of weights, 16 GFLOP a row, 144 KB a key, 600 launches.
NPU = Device("npu", 15, 0.08, 16, 1.2e-4, 25, 1.5)
HOST = Device("cpu", 40, 8, 1, 2e-3, 6, 1)
