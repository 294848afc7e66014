"""Finds the documents in one JSON record of a corpus.

Of a conversation, only what the model said is taken, since that is what a draft must guess.
"""

import json
from collections.abc import Iterator
from typing import Any

Content = str | list[int]  # A document's text, or its token ids.

# The first of these that a record has holds its documents.
_KEYS = (
    "token_ids",
    "choices",  # a reply of vLLM's server
    "response",  # also a line of a batch's output
    "completion",
    "output",  # also a reply of the Responses API
    "answer",
    "messages",
    "conversations",  # ShareGPT
    "message",
    "text",
    "content",
)
_MODELS_ROLES = ("assistant", "gpt", "chatgpt", "model", "function_call")
_OTHER_ROLES = ("user", "human", "system", "developer", "tool", "function", "observation")
# What a message, one of its parts or a tool call keeps its text under.
_KEYS_OF_A_MESSAGE = (
    "reasoning",
    "reasoning_content",
    "content",
    "value",
    "text",
    "tool_calls",
    "function",
    "arguments",
)


class BadRecord(ValueError):
    """Its message follows the record's file and line."""


def documents_of(record: Any) -> Iterator[Content]:
    """Yields nothing for a record that is well formed and has no reply, such as a failed one."""
    if isinstance(record, str):
        yield record
    elif isinstance(record, list):
        for item in record:
            yield from documents_of(item)
    elif isinstance(record, dict):
        yield from _of_fields({key.strip().lower(): value for key, value in record.items()})
    elif record is not None:
        raise BadRecord(f"has {json.dumps(record):.40} in place of text. Put it in quotes.")


def _of_fields(fields: dict[str, Any]) -> Iterator[Content]:
    if fields.get("error") or fields.get("object") == "error":
        return
    if "status_code" in fields:  # The response in a batch's output.
        yield from documents_of(fields.get("body"))
    elif _is_message(fields):
        if _is_the_models(fields.get("role", fields.get("from", "assistant"))):
            yield from _of_message(fields)
    elif known := [key for key in _KEYS if key in fields]:
        key = next((key for key in known if fields[key] is not None), known[0])
        if key == "token_ids" and fields[key] is not None:
            yield _token_ids(fields[key])
        else:
            yield from documents_of(fields[key])
    else:
        raise BadRecord(
            f"has no text, only the keys {list(fields)!s:.200}. Put the text under one of: "
            f"{', '.join(_KEYS)}."
        )


def _is_the_models(role: Any) -> bool:
    if (name := str(role).strip().lower()) not in _MODELS_ROLES + _OTHER_ROLES:
        raise BadRecord(f"has the unknown role {role!r:.40}. Use 'assistant' or 'user'.")
    return name in _MODELS_ROLES


def _is_message(fields: dict[str, Any]) -> bool:
    is_output_item = fields.get("type") in ("reasoning", "function_call")
    return is_output_item or "role" in fields or {"from", "value"} <= fields.keys()


def _of_message(said: Any) -> Iterator[str]:
    if isinstance(said, str):
        yield said
    elif isinstance(said, list):
        for part in said:
            yield from _of_message(part)
    elif isinstance(said, dict):
        for key in _KEYS_OF_A_MESSAGE:
            if key == "arguments" and isinstance(said.get(key), dict):
                yield json.dumps(said[key], ensure_ascii=False)  # as chat templates write them
            elif key != "reasoning_content" or said.get(key) != said.get("reasoning"):
                yield from _of_message(said.get(key))
    elif said is not None:
        raise BadRecord(f"has {json.dumps(said):.40} in place of a message. Put it in quotes.")


def _token_ids(given: Any) -> list[int]:
    if not isinstance(given, list) or any(type(each) is not int for each in given):
        raise BadRecord("has token_ids that are not a list of whole numbers. Fix that line.")
    return given
