"""Finds the label that a record gives its prompt."""

import unicodedata
from typing import Any

# The keys that label a record, in order of precedence. Each may also be under `metadata`.
LABEL_KEYS = ("kind", "category", "task", "task_type", "label", "tag", "tags")


def label_of(record: dict[str, Any], field: str | None = None) -> str:
    """Returns a record's label, or "". `field` names it, with a dot before each nested key."""
    paths = [field] if field else [*LABEL_KEYS, *(f"metadata.{key}" for key in LABEL_KEYS)]
    for path in paths:
        value = _look_up(record, path.lower())
        parts = value if isinstance(value, list) else [value]
        texts = [str(part).strip() for part in parts if isinstance(part, str | int | float)]
        if label := ", ".join(filter(None, texts)):
            return unicodedata.normalize("NFC", label)
    return ""


def _look_up(record: Any, path: str) -> Any:
    if not isinstance(record, dict):
        return None
    fields = {key.strip().lower(): value for key, value in record.items()}
    first, _, rest = path.partition(".")
    return fields[path] if path in fields else _look_up(fields.get(first), rest)
