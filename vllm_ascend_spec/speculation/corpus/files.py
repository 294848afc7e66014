"""Reads the documents of a corpus from files and folders. docs/corpus.md gives the formats."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vllm_ascend_spec.logs import logger
from vllm_ascend_spec.speculation.catalog import CORPUS
from vllm_ascend_spec.speculation.corpus.records import BadRecord, Content, documents_of

LARGEST_FILE = 256 * 2**20  # bytes

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet", ".arrow")
_FORMATS = "Give plain text or JSONL, uncompressed and in UTF-8."
# A record starts after any commas, and after the BOM of a file that was appended to another.
_RECORD = re.compile(r"[^\s,\ufeff]")
_LIST_OF_RECORDS = re.compile(r"\s*\[(?=\s*[{\"\[])")


class Document(NamedTuple):
    content: Content
    where: str  # Its file, and its line if it is a record.


class _NotText(ValueError):
    pass


def refusal(where: object, problem: str, kind: type[ValueError] = ValueError) -> ValueError:
    return kind(f"In the {CORPUS}, {where} {problem}")


def _files_in(folder: Path) -> Iterator[Path]:
    """Yields the files at any depth in one order, without hidden ones such as those of .git."""
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if not path.is_dir():
            yield path
        # A link to a folder that holds this one would never end.
        elif not any(map(path.samefile, path.parents)):
            yield from _files_in(path)


def _read_text(path: Path) -> str:
    if path.suffix.lower() in _TABLE_SUFFIXES:
        raise refusal(path, f"is a table. {_FORMATS}", _NotText)
    with path.open("rb") as file:
        data = file.read(LARGEST_FILE + 1)
    if len(data) > LARGEST_FILE:
        raise refusal(path, f"is over {LARGEST_FILE >> 20} MiB. Split it, or take a sample.")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        where = f"{path}, line {line},"
        raise refusal(where, f"is not UTF-8 text. {_FORMATS}", _NotText) from None
    if "\0" in text:
        raise refusal(path, f"is not UTF-8 text. {_FORMATS}", _NotText)
    # A model ends its lines with \n. Old Windows tools end a file with Ctrl-Z.
    return re.sub(r"\r\n?", "\n", text).rstrip("\x1a")


def _records(text: str, path: Path) -> Iterator[Document]:
    """Reads a series of JSON values, such as JSONL, or a JSON list of them."""
    decoder = json.JSONDecoder()
    offset, counted, line = 0, 0, 1
    # A list that spans the file is read record by record, so that an error has the record's line.
    opening = _LIST_OF_RECORDS.match(text) if path.suffix.lower() == ".json" else None
    if opening and (whole := text.rstrip()).endswith("]") and not re.search(r"\]\s*\n\[", text):
        text, offset = whole[:-1], opening.end()
    while start := _RECORD.search(text, offset):
        line, counted = line + text.count("\n", counted, start.start()), start.start()
        where = f"{path}, line {line},"
        try:
            record, offset = decoder.raw_decode(text, start.start())
            found = list(documents_of(record))
        except json.JSONDecodeError as error:
            problem = f"is not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}"
            raise refusal(where, f"{problem}. Fix or remove that record.") from None
        except BadRecord as error:
            raise refusal(where, str(error)) from None
        except (RecursionError, ValueError):
            raise refusal(where, "is nested too deeply or has too long a number.") from None
        yield from (Document(content, where) for content in found)


def _documents_in(path: Path) -> Iterator[Document]:
    text = _read_text(path)
    # A pipe has no suffix. A text file may well start like a record, if the replies are JSON.
    if path.suffix.lower() in _JSON_SUFFIXES or (not path.suffix and re.match(r'\s*\{\s*"', text)):
        yield from _records(text, path)
    else:
        yield Document(text, str(path))


def _documents_under(folder: Path) -> Iterator[Document]:
    """Leaves out a manual's pictures and the like, but no file that is named as text."""
    others = []
    for path in _files_in(folder):
        try:
            yield from _documents_in(path)
        except _NotText:
            if {suffix.lower() for suffix in path.suffixes} & {".txt", ".md", *_JSON_SUFFIXES}:
                raise
            others.append(str(path))
    if others:
        logger.warning(
            "The corpus leaves out the files that are tables or not UTF-8 text, %d in all: %s",
            len(others),
            ", ".join(others[:10]),
        )


def _paths(given: object) -> list[Path]:
    names: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    if not names or not all(isinstance(name, str | os.PathLike) and name for name in names):
        raise ValueError(
            f"{CORPUS} is {given!r:.60}. Give the path of a file or a folder, or a list of paths."
        )
    return [Path(os.path.expanduser(name)) for name in names]


def read(given: object) -> Iterator[Document]:
    """Yields the documents under the setting's paths. Each path must have some."""
    for path in _paths(given):
        is_empty = True
        try:
            for document in _documents_under(path) if path.is_dir() else _documents_in(path):
                content = document.content
                if content.strip() if isinstance(content, str) else content:
                    is_empty = False
                    yield document
        except OSError as error:
            problem = f"cannot be read: {error.strerror}. Check the path."
            raise refusal(error.filename or path, problem) from None
        if is_empty:
            raise refusal(
                path,
                "has no text. Of a conversation only the assistant's messages count, and of a "
                "batch only the requests that succeeded. Give a file with replies.",
            )
