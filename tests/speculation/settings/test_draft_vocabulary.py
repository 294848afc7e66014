"""The file that lists a drafter's tokens: it stays readable, and a bad one is refused at once."""

import json
from pathlib import Path

import pytest

from tests.support import references
from tests.support.checkpoints import tiny
from tests.support.settings import NGRAM, assert_refused
from vllm_ascend_spec.speculation.settings import draft_vocabulary

VERSION_1 = Path(__file__).with_name("draft_vocabulary_1.json")  # never to be edited
TOKENS = [2, 28, 30, 198, 260, 282]


def changed(**own):
    return json.dumps(json.loads(VERSION_1.read_text()) | own).encode()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_is_read_however_it_was_saved(tmp_path, encoding):
    (path := tmp_path / "list").write_text(VERSION_1.read_text(), encoding, newline="\r\n")
    assert list(draft_vocabulary.read(path)) == TOKENS


@pytest.mark.parametrize("version", [1.0, "1"])
def test_the_version_may_be_typed_otherwise(tmp_path, version):
    (path := tmp_path / "list").write_bytes(changed(version=version))
    assert list(draft_vocabulary.read(path)) == TOKENS


def test_a_list_is_written_as_version_1_without_the_rows_that_are_no_tokens():
    text = draft_vocabulary.as_text([*TOKENS[::-1], 30, 49200], references.tokenizer())
    assert text == VERSION_1.read_text()


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (None, "cannot be read: No such file"),
        (b"", "not valid JSON"),
        (VERSION_1.read_bytes()[:-9], "not valid JSON.* line 10"),
        (b"PK\x03\x04\x80\xff", "not valid JSON"),
        pytest.param(b"[" * 100_000, "not valid JSON", id="deep"),
        (b"[2, 28]", 'lacks "format"'),
        (changed(version=2), "has version 2.*Upgrade"),
        (changed(tokens={}), "lists nothing"),
        (changed(tokens=[2, 28]), "lists nothing"),
        (changed(tokens={"-1": "a"}), "not an id"),
        (changed(tokens={",": 28}), "not an id"),
    ],
)
def test_a_bad_file_is_refused_with_its_name(tmp_path, data, words):
    if data is not None:
        (tmp_path / "list.json").write_bytes(data)
    with pytest.raises(ValueError, match=f"list.json .*{words}"):
        draft_vocabulary.read(tmp_path / "list.json")


def test_a_list_for_another_tokenizer_or_method_is_refused_before_weights_load(ask, tmp_path):
    def with_list(path, **options):
        model = tiny("small-vocabulary")
        spec = {"model": model, "num_speculative_tokens": 2, "draft_vocabulary": path}
        return ask(spec, model=model, **options)

    def with_tokens(tokens, **options):
        (tmp_path / "list.json").write_bytes(changed(tokens=tokens))
        return with_list(str(tmp_path / "list.json"), **options)

    accepted = ("draft_model", 2)
    assert with_list(VERSION_1)[0] == accepted
    assert with_list("~/" + VERSION_1.name, env={"HOME": str(VERSION_1.parent)})[0] == accepted
    assert with_tokens({"2": "<renamed>", "30": "."})[0] == accepted
    assert_refused(with_tokens({"28": ",", "30": "?"}), "another tokenizer", "30 is '?' in it")
    assert_refused(with_tokens({"512": "."}), "another tokenizer", "the model has 512")
    found, log = with_tokens({"30": "?"}, skip_tokenizer_init=True)
    assert found == accepted and "nothing checks" in log
    assert_refused(with_list([2, 28]), "Give a file's path")
    assert_refused(ask(NGRAM | {"draft_vocabulary": str(VERSION_1)}), "no effect")
