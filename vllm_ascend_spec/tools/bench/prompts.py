"""Reads prompt files: plain text, JSONL, a JSON list, or Spec-Bench's format."""

import json
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from vllm_ascend_spec.speculation.frontend.prediction_forms import OPENAIS_FORM, parse_prediction
from vllm_ascend_spec.tools.bench import labels

LARGEST_FILE = 32 * 2**20  # bytes
Conversation = list[dict[str, Any]]

_PROMPT_KEYS = ("messages", "turns", "prompt", "question", "text")  # in order of precedence
# These hold a request in a proxy's log, in OpenAI's batch files, and in its client's arguments.
_WRAPPER_KEYS = ("request", "body", "extra_body")
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")
_FORMAT_ADVICE = "Give one prompt a line, as plain text or JSONL."


class Prompt(NamedTuple):
    messages: Conversation
    prediction: str = ""  # the predicted output, if any
    fields: dict[str, Any] = {}  # the record's other fields, such as `tools` and `max_tokens`
    label: str = ""  # the kind that the record or its file's name gives, if any
    where: str = "A prompt"  # locates the record at the start of an error message


def _decode(data: bytes, path: Path) -> str:
    """Returns the file's text with Unix line endings, detecting UTF-8 and UTF-16."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise ValueError(
            f"{path}, line {line}, is not UTF-8 or UTF-16. Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise ValueError(f"{path} is not a text file. {_FORMAT_ADVICE}")
    # Concatenated files have a BOM each, and old Windows tools end a file with Ctrl-Z.
    return re.sub(r"\r\n?", "\n", text.replace("\ufeff", "")).rstrip("\x1a")


def _is_text(content: Any) -> bool:
    """Returns whether `content` is a string or a list of OpenAI's text parts."""
    if isinstance(content, list):
        return all(isinstance(part, dict) and _is_text(part.get("text")) for part in content)
    # JSON can hold half a surrogate pair, which no tokenizer accepts.
    return isinstance(content, str) and not re.search("[\ud800-\udfff]", content)


def _normalize_keys(record: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in record.items()}


def _conversations(record: Any, where: str) -> list[Conversation]:
    """Returns a record's conversations. `where` locates the record in an error message."""
    continues = False
    if isinstance(record, dict):
        fields = record
        continues = bool(fields.get("continue_final_message"))
        key = next((key for key in _PROMPT_KEYS if fields.get(key)), "")
        record = fields.get(key) if key else None
        if key == "turns" and isinstance(record, list) and isinstance(record[0], str):
            record = record[0]  # Spec-Bench: later turns would need the model's replies
    if isinstance(record, list) and record and all(isinstance(each, str) for each in record):
        return [found for each in record for found in _conversations(each, where)]
    if isinstance(record, str) and record.strip():
        record = [{"role": "user", "content": record}]
    if isinstance(record, list) and all(
        isinstance(turn, dict) and "role" in turn for turn in record
    ):
        # A logged reply is dropped, since the model is to write it.
        while record and record[-1]["role"] == "assistant" and not continues:
            record = record[:-1]
        for number, turn in enumerate(record, 1):
            content = turn.get("content")
            calls_a_tool = content is None and turn.get("tool_calls")
            if not (isinstance(turn["role"], str) and (_is_text(content) or calls_a_tool)):
                raise ValueError(f"{where} has no text in its message {number}. Give it some.")
        if record:
            return [record]
    raise ValueError(f"{where} holds no prompt. Put one under a key of: {', '.join(_PROMPT_KEYS)}.")


def _prediction(given: Any, where: str) -> str:
    """Returns the text of a predicted output. A list is taken for OpenAI's text parts."""
    if isinstance(given, list):
        given = {"type": "content", "content": given}
    with suppress(ValidationError):
        if isinstance(text := parse_prediction(given), str):
            return text
    raise ValueError(
        f"{where} has a prediction that is not text. Give a string, or {OPENAIS_FORM}."
    )


def _flattened(record: dict[str, Any]) -> dict[str, Any]:
    """Returns a record's fields, with those of the request that it wraps, as a log's line does."""
    fields = _normalize_keys(record)
    for key in _WRAPPER_KEYS:
        if isinstance(fields.get(key), dict):
            inner = _normalize_keys(fields.pop(key))
            fields |= inner
    return {key: value for key, value in fields.items() if value is not None}


def _prompts_of_record(record: Any, where: str, kind_field: str | None) -> list[Prompt]:
    if not isinstance(record, dict):
        return [Prompt(messages, where=where) for messages in _conversations(record, where)]
    fields = _flattened(record)
    conversations = _conversations(fields, where)
    label = labels.label_of(fields, kind_field) or labels.label_of(record, kind_field)
    given = fields.pop("prediction", None)
    if isinstance(fields.get("vllm_xargs"), dict):
        in_xargs = fields["vllm_xargs"].pop("prediction", None)
        given = in_xargs if given is None else given
    prediction = "" if given is None else _prediction(given, where)
    others = {key: fields[key] for key in fields.keys() - {*_PROMPT_KEYS, *labels.LABEL_KEYS}}
    return [Prompt(messages, prediction, others, label, where) for messages in conversations]


def _parse_json(text: str, path: Path, kind_field: str | None) -> list[Prompt]:
    """Parses a series of JSON values, such as JSONL, or one JSON list of records."""
    decoder = json.JSONDecoder()
    offset = 0
    line = 1
    found: list[Prompt] = []
    while start := re.compile(r"[^\s,]").search(text, offset):
        line += text.count("\n", offset, start.start())
        try:
            record, offset = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{path}, line {error.lineno}, is not valid JSON: {error.msg}. Fix that line."
            ) from None
        except (RecursionError, ValueError):
            raise ValueError(
                f"{path}, line {line}, is nested too deeply or has too long a number. "
                f"{_FORMAT_ADVICE}"
            ) from None
        where = f"{path}, line {line},"
        line += text.count("\n", start.start(), offset)
        # A list that is the whole file holds records. Any other list is one record.
        if isinstance(record, list) and not found and not text[offset:].strip():
            for number, item in enumerate(record, 1):
                found += _prompts_of_record(
                    item, f"{path}, record {number} of the list,", kind_field
                )
        else:
            found += _prompts_of_record(record, where, kind_field)
    return found


def read_prompts(path: Path, kind_field: str | None = None) -> list[Prompt]:
    """Returns a file's prompts, or raises a ValueError that says where the file is wrong."""
    if path.suffix.lower() in _TABLE_SUFFIXES:
        raise ValueError(f"{path} is a table. {_FORMAT_ADVICE}")
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}. Check --prompts.") from None
    if len(data) > LARGEST_FILE:
        raise ValueError(f"{path} is over 32 MiB. A few dozen prompts are enough: take a sample.")
    text = _decode(data, path)
    if path.suffix.lower() in (".json", ".jsonl") or re.match(r'\s*(\[\s*)?\{\s*"', text):
        prompts = _parse_json(text, path, kind_field)
    else:
        prompts = [
            Prompt([{"role": "user", "content": line}], where=f"{path}, line {number},")
            for number, line in enumerate(map(str.strip, text.split("\n")), 1)
            if line
        ]
    if not prompts:
        raise ValueError(f"{path} has no prompts. {_FORMAT_ADVICE}")
    return prompts


def read_files(paths: list[Path], kind_field: str | None = None) -> list[Prompt]:
    """Returns the prompts of all the files. Of several files, each labels its unlabelled ones."""
    paths = list(dict.fromkeys(paths))
    files = {path: read_prompts(path, kind_field) for path in paths}
    if kind_field and not any(prompt.label for prompts in files.values() for prompt in prompts):
        raise ValueError(
            f"No record has a label under {kind_field!r}. Check --kind-field: it names a key that "
            "holds text or a number, such as metadata.route."
        )
    if len(paths) == 1:
        return files[paths[0]]
    stems = Counter(path.stem for path in paths)
    names = {path: path.stem if stems[path.stem] == 1 else str(path) for path in paths}
    return [
        prompt._replace(label=prompt.label or names[path])
        for path, prompts in files.items()
        for prompt in prompts
    ]
