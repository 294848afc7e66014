"""Decides which kinds of verification have graphs, and which of them serves a step.

The budget has three verification graphs for each shape. Where one of the kernels' graphs serves
several sampling modes at no cost, the others go to grammars and penalties. Further kinds get only
the graphs that the budget has to spare, so they never take a size from plain requests.
"""

from typing import NamedTuple

from vllm_ascend_spec.ascend.graphs.shapes import GraphShape
from vllm_ascend_spec.ascend.ops import choice
from vllm_ascend_spec.ascend.ops.choice import Kernels
from vllm_ascend_spec.ascend.ops.verify import VERIFICATION, Rule
from vllm_ascend_spec.ascend.sampler import Edits, SamplingMode


class Verification(NamedTuple):
    """What a graph does, or what a batch needs. Of two kinds, the lesser is the cheaper."""

    edits: Edits
    mode: SamplingMode

    def serves(self, needed: "Verification") -> bool:
        return self.edits >= needed.edits and self.mode >= needed.mode


_GREEDY = Verification(Edits.NONE, SamplingMode.GREEDY)
_SAMPLED = Verification(Edits.NONE, SamplingMode.SAMPLED)
_FILTERED = Verification(Edits.NONE, SamplingMode.FILTERED)
_MASKED = Verification(Edits.GRAMMAR, SamplingMode.FILTERED)
_EDITED = Verification(Edits.ALL, SamplingMode.FILTERED)
_EDITED_GREEDY = Verification(Edits.ALL, SamplingMode.GREEDY)


def _kinds(rule: Rule) -> tuple[list[Verification], list[Verification]]:
    """Returns the kinds that every shape has, and those that it has if the budget allows."""
    kernels = choice.for_kernel(VERIFICATION.title)
    if kernels is Kernels.CPP:
        # The kernel reads each request's mode for itself. A CPU has no launches to save, so it
        # leaves penalties and bias to eager code, which edits only the rows that need it.
        return [_FILTERED, _MASKED], []
    if kernels is Kernels.TRITON:
        # Under Rule.MATCH, greedy and sampled batches launch the same kernels.
        return [_SAMPLED, _FILTERED, _EDITED], [_MASKED, *[_GREEDY] * (rule is not Rule.MATCH)]
    return [_GREEDY, _SAMPLED, _FILTERED], [_EDITED_GREEDY, _EDITED]


class VerificationGraphs:
    """The kinds of verification that each shape has a graph for."""

    def __init__(self, shapes: list[GraphShape], rule: Rule, spare_graphs: int) -> None:
        always, optional = _kinds(rule)
        self._kinds: dict[GraphShape, list[Verification]] = {}
        # The smallest batches come first, because launches are the largest share of their steps.
        for shape in sorted(shapes):
            extra = optional if len(optional) <= spare_graphs else []
            spare_graphs -= len(extra)
            self._kinds[shape] = sorted(always + extra)

    def shapes_by_kind(self) -> dict[Verification, list[GraphShape]]:
        """The kinds and the shapes that take the most memory come first."""
        shapes = sorted(self._kinds, key=lambda shape: -shape.tokens)
        kinds = sorted({kind for own in self._kinds.values() for kind in own}, reverse=True)
        return {kind: [shape for shape in shapes if kind in self._kinds[shape]] for kind in kinds}

    def fit(self, shape: GraphShape, needed: Verification) -> Verification | None:
        """Returns the shape's cheapest kind that serves a batch, or None to verify eagerly."""
        return next((kind for kind in self._kinds[shape] if kind.serves(needed)), None)
