"""What a step takes, in milliseconds, on devices that are made up or fitted to published figures.
Nothing here was measured.

No formula has the form that the tuner fits: rows come in tiles, memory's limit goes smoothly over
into arithmetic's, and launches overlap the device's work.
"""

import math
import random
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np


class Drafter(NamedTuple):
    """The costs of one draft step."""

    weights: float  # Its weights, as a share of the target's.
    kv_cache: float  # Its KV cache, as a share of the target's.
    launches: float  # Its eager launches, as a share of the target's.


DRAFTERS = {
    "draft_model": Drafter(0.12, 0.78, 0.78),  # Qwen3-0.6B beside Qwen3-8B
    "eagle3": Drafter(0.05, 0.03, 0.06),
    "ngram": Drafter(0.02, 0.0, 0.04),
}


@dataclass(frozen=True)
class Device:
    kind: str
    read: float  # The time to read the target's weights.
    row: float  # The time of one row's arithmetic.
    tile: int  # Rows are computed in tiles of so many.
    kv_token: float  # The time to read one token of the KV cache.
    eager_launches: float  # The host's time to launch the target without a graph.
    graph_launch: float
    executor: str = "uni"
    asynchronous: bool = True
    exchange: float = 0.0  # The time to send one row between devices, which nothing overlaps.
    experts: float = 0.0  # The time to read all routed experts. A row takes one in 32 at random.
    kv_draft: float = 0.0  # The time for one draft token to attend to one token of the KV cache.
    measured: tuple = ()  # Pairs of rows and time. They replace `read`, `row` and `tile`.

    def _dense(self, rows):
        if self.measured:
            counts, times = zip(*self.measured, strict=True)
            # Past the largest step that was timed, the time grows in proportion to the rows.
            return float(np.interp(rows, counts, times)) * max(rows / counts[-1], 1)
        arithmetic = self.row * self.tile * math.ceil(rows / self.tile)
        small_rows = 1 + 0.015 * math.log2(rows)
        return (self.read**3 + arithmetic**3) ** (1 / 3) * small_rows

    def forward(self, rows, kv_len, drafts=0):
        """`drafts` is the mean of the requests' draft tokens."""
        experts = self.experts * (1 - (31 / 32) ** rows)
        attention = (self.kv_token + self.kv_draft * drafts) * kv_len
        return self._dense(rows) + experts + self.exchange * rows + attention

    def draft_step(self, drafter, rows, kv_len):
        return drafter.weights * self.forward(rows, 0) + drafter.kv_cache * self.kv_token * kv_len


def as_reported(device, report):
    """Returns the device with the times in a report of `check`, which has none for a KV cache."""
    steps = report["steps"]["times"]
    on_graphs = [step for step in steps if not step["with_prefill"]]
    by_rows = {s["requests"] * (s["draft_length"] + 1): s["ms"] for s in on_graphs}
    (eager,) = (step["ms"] for step in steps if step["with_prefill"])
    changes = {"measured": tuple(sorted(by_rows.items())), "eager_launches": eager}
    if costs := report["costs"]:  # A step launches 4 graphs, and about 10 operators.
        changes["graph_launch"] = 4 * costs["graph_launch_ms"] + 10 * costs["launch_ms"]
    return replace(device, **changes)


@cache
def busy_spell(seed, place):
    """Returns the logarithm of a busy machine's slowness at a place in its work, such as a token.

    Every 50 places it may become 30% slower or recover. A tenth of those spells begin with a stall,
    in which 15 places take two to six times as long.
    """
    spell, since = divmod(place, 50)
    rng = random.Random(f"{seed} {spell}")
    slow, stalls, stall = rng.random() < 0.5, rng.random() < 0.1, rng.uniform(2, 6)
    return math.log(1.3) * slow + math.log(stall) * (stalls and since < 15)


# Qwen3-8B on a 910B3: 16 GB of weights, 16 GFLOP a row, 144 KB of KV cache a token, 600 launches.
NPU = Device("npu", 15, 0.08, 16, 1.2e-4, 25, 1.5)
CPU = Device("cpu", 40, 8, 1, 2e-3, 6, 1)

# These are fitted to the times in `simulated_loads.PUBLISHED`. No source tells the host's time from
# the device's, so `read` holds all that does not grow with the batch. Eager launches are guesses.
# What a row adds is taken for the all-reduces between four cards.
QWEN3_32B = Device("npu", 54.5, 0.08, 16, 9e-5, 60, 1.5, "mp", exchange=0.11)
# A prompt token takes only 0.05 ms there, so what a draft token adds is taken for its attention. It
# grows with the context, and start-up cannot see it.
DEEPSEEK = Device("npu", 38.7, 0.05, 16, 4.9e-4, 50, 1.5, "mp", experts=5, kv_draft=3e-4)
QWEN3_14B = Device("npu", 44.5, 0.14, 16, 1.3e-4, 45, 1.5)
