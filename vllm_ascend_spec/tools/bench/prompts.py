"""Reads prompt files as people save them: plain text, JSONL, a JSON list or Spec-Bench's."""

import json
import re
from pathlib import Path
from typing import Any, NamedTuple

LARGEST_FILE = 32 * 2**20
Conversation = list[dict[str, Any]]

_KEYS = ("messages", "turns", "prompt", "question", "text")
_TABLES = (".csv", ".tsv", ".xlsx", ".parquet")
_FORMATS = "Give one prompt a line, as plain text or JSONL."


class Prompt(NamedTuple):
    messages: Conversation
    prediction: str = ""  # what the reply is expected to be
    fields: dict[str, Any] = {}  # the record's others, such as `tools` and `max_tokens`


def _decode(data: bytes, path: Path) -> str:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise ValueError(
            f"{path}, line {line}, is not UTF-8 or UTF-16. Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise ValueError(f"{path} is not a text file. {_FORMATS}")
    # Joined files carry a BOM each, and old Windows tools end a file with Ctrl-Z.
    return re.sub(r"\r\n?", "\n", text.replace("\ufeff", "")).rstrip("\x1a")


def _is_text(content: Any) -> bool:
    if isinstance(content, list):  # OpenAI's parts
        return all(isinstance(part, dict) and _is_text(part.get("text")) for part in content)
    return isinstance(content, str) and not re.search("[\ud800-\udfff]", content)


def _fields(record: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in record.items()}


def _conversations(record: Any, where: str) -> list[Conversation]:
    if isinstance(record, dict):
        fields = _fields(record)
        key = next((key for key in _KEYS if fields.get(key)), "")
        record = fields.get(key) if key else None
        if key == "turns" and isinstance(record, list) and isinstance(record[0], str):
            record = record[0]  # Spec-Bench: later turns would need the model's replies
    if isinstance(record, list) and record and all(isinstance(each, str) for each in record):
        return [found for each in record for found in _conversations(each, where)]
    if isinstance(record, str) and record.strip():
        record = [{"role": "user", "content": record}]
    if isinstance(record, list) and all(
        isinstance(turn, dict) and {"role", "content"} <= turn.keys() for turn in record
    ):
        while record and record[-1]["role"] == "assistant":
            record = record[:-1]
        for number, turn in enumerate(record, 1):
            calls_a_tool = turn["content"] is None and turn.get("tool_calls")
            if not (isinstance(turn["role"], str) and (_is_text(turn["content"]) or calls_a_tool)):
                raise ValueError(f"{where} has no text in its message {number}. Give it some.")
        if record:
            return [record]
    raise ValueError(f"{where} holds no prompt. Put one under a key of: {', '.join(_KEYS)}.")


def _prediction(given: Any, where: str) -> str:
    """As text, or in any of OpenAI's forms."""
    content: Any = given.get("content") if isinstance(given, dict) else given
    if not _is_text(content):
        raise ValueError(f"{where} has a prediction that is not text. Give a string.")
    if isinstance(content, list):
        return "".join(_prediction(part["text"], where) for part in content)
    return content


def _prompts(record: Any, where: str) -> list[Prompt]:
    fields = _fields(record) if isinstance(record, dict) else {}
    given = fields.pop("prediction", None)
    prediction = "" if given is None else _prediction(given, where)
    others = {key: value for key, value in fields.items() if key not in _KEYS and value is not None}
    return [Prompt(messages, prediction, others) for messages in _conversations(record, where)]


def _json_records(text: str, path: Path) -> list[Prompt]:
    decoder, place, line = json.JSONDecoder(), 0, 1
    found: list[Prompt] = []
    while start := re.compile(r"[^\s,]").search(text, place):
        line += text.count("\n", place, start.start())
        try:
            record, place = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{path}, line {error.lineno}, is not valid JSON: {error.msg}. Fix that line."
            ) from None
        except (RecursionError, ValueError):
            raise ValueError(
                f"{path}, line {line}, is nested too deeply or has too long a number. {_FORMATS}"
            ) from None
        where = f"{path}, line {line},"
        line += text.count("\n", start.start(), place)
        if isinstance(record, list) and not found and not text[place:].strip():  # the whole file
            for number, item in enumerate(record, 1):
                found += _prompts(item, f"{path}, record {number} of the list,")
        else:
            found += _prompts(record, where)
    return found


def read_prompts(path: Path) -> list[Prompt]:
    if path.suffix.lower() in _TABLES:
        raise ValueError(f"{path} is a table. {_FORMATS}")
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}. Check --prompts.") from None
    if len(data) > LARGEST_FILE:
        raise ValueError(f"{path} is over 32 MiB. A few dozen prompts are enough: take a sample.")
    text = _decode(data, path)
    if path.suffix.lower() in (".json", ".jsonl") or re.match(r'\s*(\[\s*)?\{\s*"', text):
        prompts = _json_records(text, path)
    else:
        lines = filter(None, map(str.strip, text.split("\n")))
        prompts = [Prompt([{"role": "user", "content": line}]) for line in lines]
    if not prompts:
        raise ValueError(f"{path} has no prompts. {_FORMATS}")
    return prompts


def evenly(prompts: list[Prompt], most: int) -> list[Prompt]:
    count = min(len(prompts), most)
    return [prompts[index * len(prompts) // count] for index in range(count)]
