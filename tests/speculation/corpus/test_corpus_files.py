"""A corpus is read as users have it, and a bad one is refused with its file and line."""

import gzip
import json

import pytest

from tests.support import references
from tests.support.settings import NGRAM, assert_refused
from vllm_ascend_spec.speculation.corpus import files, index, loading
from vllm_ascend_spec.speculation.corpus.files import Document

ASKED = {"role": "user", "content": "A secret?"}
SAID = {"role": "assistant", "content": "Yes."}
CALL = {"type": "function", "function": {"name": "f", "arguments": '{"a": "é"}'}}


def read(*paths):
    return [document.content for document in files.read(list(paths))]


def batch_line(body, status=200):
    response = {"status_code": status, "request_id": "r", "body": body}
    return {"id": "b", "custom_id": "c", "response": response, "error": None}


@pytest.mark.parametrize(
    ("record", "documents"),
    [
        ("Yes.", ["Yes."]),
        ({"id": 1, " Text": "Yes."}, ["Yes."]),
        ({"prompt": "A secret?", "completion": "Yes."}, ["Yes."]),
        ({"prompt": [ASKED], "completion": [SAID]}, ["Yes."]),
        ({"instruction": "A secret?", "input": "", "output": "Yes."}, ["Yes."]),
        ({"messages": [ASKED, SAID, ASKED, SAID | {"content": "No."}]}, ["Yes.", "No."]),
        ([ASKED, SAID], ["Yes."]),
        ({"messages": [ASKED]}, []),
        ({"messages": [SAID | {"content": [{"type": "text", "text": "Yes."}]}]}, ["Yes."]),
        ({"messages": [SAID | {"reasoning": "Hm.", "reasoning_content": "Hm."}]}, ["Hm.", "Yes."]),
        ({"messages": [SAID | {"content": None, "tool_calls": [CALL]}]}, ['{"a": "é"}']),
        (SAID | {"tool_calls": [{"function": {"arguments": {"a": "é"}}}]}, ["Yes.", '{"a": "é"}']),
        ({"conversations": [{"from": w, "value": w} for w in ("human", "gpt")]}, ["gpt"]),
        (batch_line({"choices": [{"message": SAID, "token_ids": None}] * 2}), ["Yes."] * 2),
        (batch_line({"choices": [{"index": 0, "text": "Yes."}]}), ["Yes."]),
        (batch_line({"choices": [{"message": SAID | {"role": " Assistant"}}]}, 200.0), ["Yes."]),
        (batch_line(None, status=400), []),
        (batch_line({"object": "error", "message": "It failed."}, status=400), []),
        ({"custom_id": "c", "response": None, "error": {"message": "It failed."}}, []),
        ({"output": [{"type": "reasoning", "content": [{"text": "Hm."}]}, SAID]}, ["Hm.", "Yes."]),
        ({"token_ids": [3, 4], "text": "Yes."}, [[3, 4]]),
    ],
)
def test_only_the_reply_of_a_record_is_taken(tmp_path, record, documents):
    (path := tmp_path / "a.jsonl").write_text(f'{json.dumps(record)}\n{{"text": "Last."}}\n')
    assert read(path) == [*documents, "Last."]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.JSONL", '\ufeff{"text": "a\\nb"}\r\n\r\n\ufeff{"text": "c"}'),
        ("a.json", json.dumps([{"text": "a\nb"}, "c"], indent=2)),
        ("a.json", '["a\\nb"]\n["c"]\n'),
        ("results", '{"text": "a\\nb"}\n{"text": "c"}\n'),
    ],
)
def test_records_are_read_however_they_were_saved(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read(tmp_path / name) == ["a\nb", "c"]


def test_a_folder_gives_each_visible_file_in_order_and_a_text_file_is_one_document(tmp_path):
    texts = {"b.txt": '\ufeff{"a": 1}\r\n\r\nb', "a/z.py": "z", ".git/x": "x", "c.md": " \n"}
    for name, text in (texts | {"d.jsonl": '"d"'}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
    (tmp_path / "a" / "up").symlink_to(tmp_path)
    assert read(tmp_path, tmp_path / "a/z.py") == ["z", '{"a": 1}\n\nb', "d", "z"]


@pytest.mark.slow
def test_a_folders_pictures_are_left_out_but_its_broken_text_is_refused(ask, tmp_path):
    (tmp_path / "a.txt").write_text("one")
    (tmp_path / "b.png").write_bytes(b"\x89PNG")
    found, log = ask(NGRAM | {"corpus": tmp_path})
    assert found == ("ngram", 5) and "1 document" in log and f"1 in all: {tmp_path}/b.png" in log
    (tmp_path / "c.jsonl.gz").write_bytes(gzip.compress(b'"a"'))
    assert_refused(ask(NGRAM | {"corpus": tmp_path}), "c.jsonl.gz", "uncompressed")


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.txt", None, "cannot be read: No such file"),
        ("a.txt", b"\n", "has no text"),
        ("a.txt", b"one\ncaf\xe9", "line 2, is not UTF-8"),
        ("a.txt", "one".encode("utf-16"), "is not UTF-8"),
        ("a.txt", "one".encode("utf-16-le"), "is not UTF-8"),
        ("a.jsonl.gz", gzip.compress(b'"a"', mtime=0), "uncompressed"),
        ("a.csv", b"text\none\n", "is a table"),
        ("a.jsonl", b'"a"\n\n{"text": "b"\n"c"\n', "line 3, is not valid JSON"),
        ("a.jsonl", b'"a"\n{"prompt": "b"}', r"line 2, has no text, only the keys \['prompt'\]"),
        ("a.json", b'[\n"a",\n{"text": 3}\n]', "line 3, has 3 in place of text"),
        ("a.jsonl", b'{"role": "bot", "content": "a"}', "line 1, has the unknown role 'bot'"),
        ("a.json", b'[\n"a",\n"b"', "is not valid JSON"),
        ("a.jsonl", b'{"token_ids": [1, true]}', "line 1, has token_ids that are not"),
        ("a.jsonl", json.dumps({"messages": [ASKED]}).encode(), "only the assistant's messages"),
        pytest.param("a.jsonl", b"[" * 100_000, "line 1, is nested too deeply", id="deep"),
    ],
)
def test_a_bad_file_is_refused_with_its_name_and_line(tmp_path, name, data, words):
    if data is not None:
        (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=f"{name}.*{words}"):
        read(tmp_path / name)


@pytest.mark.slow
def test_a_long_text_is_tokenized_in_pieces_as_it_would_be_whole():
    tokenizer, text = references.tokenizer(), "Some  words,\n\n\tand 12 more. " * 6000
    tokens = loading.tokenize([Document(text, "a"), Document("\ud800", "b")], tokenizer, 2**16)
    whole, mark = (tokenizer.encode(each, add_special_tokens=False) for each in (text, "?"))
    assert tokens.tolist() == [*whole, index.END, *mark, index.END]


@pytest.mark.slow
def test_a_corpus_past_a_limit_is_refused(tmp_path):
    most = Document([0] * (index.MAX_TOKENS - 1), "a.jsonl, line 1,")
    assert len(loading.tokenize([most], None, 1)) == index.MAX_TOKENS
    with pytest.raises(ValueError, match="line 2, goes past the limit of 10,000,000 tokens"):
        loading.tokenize([most, Document([0], "a.jsonl, line 2,")], None, 1)
    with (path := tmp_path / "a.txt").open("wb") as file:
        file.truncate(files.LARGEST_FILE + 1)
    with pytest.raises(ValueError, match="is over 256 MiB"):
        read(path)


@pytest.mark.slow
def test_the_setting_takes_paths_and_is_checked_before_weights_load(ask, tmp_path):
    (text := tmp_path / "a.txt").write_text("one two three")
    (ids := tmp_path / "b.jsonl").write_text('{"token_ids": [7]}\n{"token_ids": [49152]}')
    found, log = ask(NGRAM | {"corpus": ["~/a.txt", text]}, env={"HOME": str(tmp_path)})
    assert found == ("ngram", 5) and "6 tokens in 2 documents" in log and "any user can" in log
    found, log = ask(None, "--speculative-config", json.dumps(NGRAM | {"corpus": str(text)}))
    assert found == ("ngram", 5) and "3 tokens in 1 document," in log
    assert_refused(ask(NGRAM | {"corpus": ids}), "b.jsonl, line 2, has the token id 49152")
    assert_refused(ask(NGRAM | {"corpus": text}, skip_tokenizer_init=True), "no tokenizer")
    for wrong in (True, 3, [], [""], {"path": "a.txt"}):
        assert_refused(ask(NGRAM | {"corpus": wrong}), "Give the path of a file or a folder")
