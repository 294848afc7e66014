"""`bench` reads prompt files in each documented format, and says where a bad file is wrong."""

import codecs
import json

import pytest

from vllm_ascend_spec.tools.bench.prompts import LARGEST_FILE, read_prompts

PROMPTS = ["Où est la gare ?", "二 and two"]
FORMS = {
    "plain.txt": "\n\n".join(PROMPTS) + "\n \n",
    "prompt.jsonl": "\n\n".join(json.dumps({"prompt": p}, ensure_ascii=False) for p in PROMPTS),
    "spec-bench.jsonl": "\n".join(json.dumps({"id": 1, "turns": [p, "More"]}) for p in PROMPTS),
    "chat.txt": "\n".join(
        json.dumps({"messages": [{"role": "user", "content": p}]}) for p in PROMPTS
    ),
    "batch.jsonl": json.dumps({"prompt": PROMPTS}),
    "list.json": json.dumps(PROMPTS, indent=2),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_each_format_as_people_save_it(tmp_path, encoding, newline):
    for name, text in FORMS.items():
        (tmp_path / name).write_bytes(text.replace("\n", newline).encode(encoding))
        found = read_prompts(tmp_path / name)
        assert [each[:2] for each in found] == [
            ([{"role": "user", "content": p}], "") for p in PROMPTS
        ]


def test_a_prediction_is_text_or_in_any_of_openais_forms(tmp_path):
    parts = [{"type": "text", "text": "a "}, {"type": "text", "text": "b"}]
    forms = ["a b", parts, *({"type": "content", "content": each} for each in ("a b", parts)), None]
    lines = (json.dumps({"prompt": "Go", "Prediction": form}) for form in forms)
    (path := tmp_path / "predicted.jsonl").write_text("\n".join(lines))
    assert [prompt.prediction for prompt in read_prompts(path)] == ["a b"] * 4 + [""]


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("empty.txt", codecs.BOM_UTF8 + b"\n", "no prompts"),
        ("latin.txt", b"fine\ncaf\xe9", "line 2, is not UTF-8"),
        ("cut.jsonl", b'{"prompt": "a"}\n{"prompt": "b', "line 2, is not valid JSON"),
        ("keys.jsonl", b'{"prompt": "a"}\n\n{"input": "b"}', "line 3, holds no prompt"),
        ("long.json", json.dumps(["a"] * 40 + [{}], indent=2).encode(), "record 41 of the list"),
        ("null.jsonl", b'{"messages": [{"role": "user", "content": null}]}', "no text in its"),
        ("label.jsonl", b'{"prompt": "a", "prediction": 1}', "line 1, has a prediction that"),
        ("half.jsonl", b'{"prompt": "\\ud800"}', "no text in its"),
        pytest.param("deep.json", b"[" * 100_000, "nested too deeply", id="deep"),
        ("table.csv", b"a,b", "is a table"),
        ("binary", b"PK\x03\x04\x00\x00", "not a text file"),
        ("missing.txt", None, "Cannot read"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(tmp_path, name, data, words):
    if data is not None:
        (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=words):
        read_prompts(tmp_path / name)


def test_a_huge_file_is_refused(tmp_path):
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(100 * LARGEST_FILE)
    with pytest.raises(ValueError, match="over 32 MiB"):
        read_prompts(tmp_path / "huge.txt")
