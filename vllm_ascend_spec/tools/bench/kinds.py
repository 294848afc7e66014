"""Sorts prompts into kinds, so that a gain on one kind is not lost among the others."""

import math
from collections import Counter
from collections.abc import Sequence

from vllm_ascend_spec.tools.bench.prompts import Prompt

# The kinds of a prompt that has no label.
PREDICTION, TOOLS, SCHEMA, COPY, CHAT = "prediction", "tools", "schema", "copy", "chat"
_COPIED_RUN = 4  # A reply's token counts as copied if a run of this many is also in the prompt.


def known_kind(prompt: Prompt) -> str:
    """Returns the prompt's kind, or "" if only its reply can tell `COPY` from `CHAT`."""
    fields = prompt.fields
    if prompt.label:
        return prompt.label
    if prompt.prediction:
        return PREDICTION
    if fields.get("tools") and fields.get("tool_choice") != "none":
        return TOOLS
    has_format = fields.get("response_format", {"type": "text"}) != {"type": "text"}
    return SCHEMA if has_format or fields.get("structured_outputs") else ""


def kind_of_reply(prompt: Sequence[int], reply: Sequence[int]) -> str:
    """Returns `COPY` if over half of the reply's tokens are copied from the prompt, or `CHAT`."""

    def runs(tokens: Sequence[int]) -> list[tuple[int, ...]]:
        return list(zip(*(tokens[start:] for start in range(_COPIED_RUN)), strict=False))

    in_prompt = set(runs(prompt))
    starts = (start for start, run in enumerate(runs(reply)) if run in in_prompt)
    copied = {start + offset for start in starts for offset in range(_COPIED_RUN)}
    return COPY if 2 * len(copied) > len(reply) else CHAT


def pick_evenly(prompts: list[Prompt], limit: int) -> list[Prompt]:
    """Returns at most `limit` of the prompts. Each kind keeps its share, to within one prompt.

    The kinds are mixed in the result, as they are in a server's batches.
    """
    by_kind = sorted(prompts, key=known_kind)
    count = min(len(prompts), limit)
    picked = [by_kind[index * len(prompts) // count] for index in range(count)]
    totals = Counter(map(known_kind, picked))
    seen: Counter[str] = Counter()

    def place_in_its_kind(prompt: Prompt) -> float:
        seen[kind := known_kind(prompt)] += 1
        return (seen[kind] - 0.5) / totals[kind]

    return sorted(picked, key=place_in_its_kind)


def left_out(prompts: list[Prompt], picked: list[Prompt]) -> tuple[list[str], int]:
    """Returns the kinds that `picked` lacks, and a limit at which `pick_evenly` has them all."""
    counts = Counter(known_kind(prompt) or CHAT for prompt in prompts)
    missing = counts.keys() - {known_kind(prompt) or CHAT for prompt in picked}
    return sorted(missing), math.ceil(len(prompts) / min(counts.values()))
