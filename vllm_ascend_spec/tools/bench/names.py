"""Names the set-ups by what differs between them."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from vllm_ascend_spec.speculation.catalog import ADAPTIVE_LENGTH, DRAFT_VOCABULARY, WITH_LOOKUP
from vllm_ascend_spec.tools.bench.comparison import PLAIN, SetUp

_SUFFIXES = {WITH_LOOKUP: " + lookup", DRAFT_VOCABULARY: " + list"}
_CEILING = "num_speculative_tokens"
_SHOWN_AS_LENGTH = {_CEILING, ADAPTIVE_LENGTH}
_PATHS = ("model", DRAFT_VOCABULARY)


def _shortest_end(path: str, others: set[str]) -> str:
    """Returns the fewest last parts of the path that none of the other paths ends with."""
    parts = PurePath(path).parts
    rivals = [PurePath(other).parts for other in others - {path}]
    for count in range(1, len(parts)):
        if all(rival[-count:] != parts[-count:] for rival in rivals):
            return str(PurePath(*parts[-count:]))
    return path


def _settings(set_ups: Sequence[SetUp]) -> list[dict[str, Any]]:
    """Returns each set-up's config, with its paths cut to what tells them apart."""
    specs = [dict(set_up.spec or {}) for set_up in set_ups]
    for key in _PATHS:
        holders = [spec for spec in specs if isinstance(spec.get(key), str)]
        paths = {spec[key] for spec in holders}
        for spec in holders:
            spec[key] = _shortest_end(spec[key], paths)
    return specs


def distinct_names(set_ups: Sequence[SetUp]) -> list[str]:
    """Returns a name for each set-up. Two have the same one only if their lengths differ.

    A name has the method, the drafter, and each setting that another set-up of both lacks.
    """
    specs = _settings(set_ups)
    stems = [
        (f"{set_up.method}: {spec['model']}" if spec.get("model") else set_up.method)
        + "".join(suffix for key, suffix in _SUFFIXES.items() if spec.get(key))
        for set_up, spec in zip(set_ups, specs, strict=True)
    ]
    rows = list(zip(stems, specs, (set_up.length for set_up in set_ups), strict=True))
    seen: Counter[tuple[str, int | None]] = Counter([(PLAIN, 0)])
    names = []
    for stem, spec, length in rows:
        name = stem
        namesakes = [(other, k) for other_stem, other, k in rows if other_stem == stem]
        for key in sorted(spec.keys() - _SHOWN_AS_LENGTH):
            value = spec[key]
            if any(other.get(key) != value for other, _ in namesakes):
                name += f", {key}={value if isinstance(value, str) else json.dumps(value)}"
        ceilings = {other.get(_CEILING) for other, k in namesakes if k is None}
        if length is None and len(ceilings) > 1:
            name += f", up to {spec.get(_CEILING)}"
        seen[name, length] += 1
        names.append(f"{name} #{seen[name, length]}" if seen[name, length] > 1 else name)
    return names
