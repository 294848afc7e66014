"""The tables of docs/performance.md, in the order in which they are measured."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks import (
    corpus,
    decoding,
    experts,
    kept_states,
    latent,
    lora,
    overhead,
    peers,
    predictions,
    quantization,
    recurrent,
    scaling,
    sparse,
    structured,
    verification,
    with_lookup,
)
from benchmarks.page import Row
from benchmarks.run import Run


@dataclass(frozen=True)
class Table:
    measure: Callable[[Run], Iterator[Row]]
    minutes: float  # what it takes in a whole run on two cores of a server, starts included
    needs_llama_cpp: bool = False
    draw: Callable[[list[Row], Path], None] | None = None  # It makes the page's plot.
    # It starts engines of its own, or none, and has the machine's memory to itself.
    runs_alone: bool = False


# Neighbours share engines. `overhead` is the first to use its own, so no tuner there has a past.
TABLES = {
    "exact-predictions": Table(predictions.exact, 1.5),
    "overhead": Table(overhead.nothing_to_gain, 17.5),
    "one-request": Table(decoding.one_request, 5),
    "with-lookup": Table(with_lookup.lookup_beside_a_drafter, 5),
    "grammars": Table(structured.grammars, 3),
    "inexact-predictions": Table(predictions.inexact, 2),
    "corpus": Table(corpus.earlier_replies, 4),
    "llama-cpp": Table(peers.beside_llama_cpp, 5, needs_llama_cpp=True, draw=peers.draw),
    "w8a8": Table(quantization.w8a8, 0.5),
    "lora": Table(lora.adapter, 2),
    "experts": Table(experts.mixture_of_experts, 2),
    "w4a8": Table(experts.w4a8, 1),
    "latent": Table(latent.deepseeks_attention, 1.5, runs_alone=True),
    "sparse": Table(sparse.ten_times_the_context, 0.2, runs_alone=True),
    "verification": Table(verification.kernel, 0.5, runs_alone=True),
    "scaling": Table(scaling.ten_times, 1, runs_alone=True),
    "recurrent-memory": Table(recurrent.memory, 1, runs_alone=True),
    "recurrent-prefixes": Table(kept_states.prefix_caching, 1, runs_alone=True),
}
