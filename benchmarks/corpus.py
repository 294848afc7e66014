"""Times a corpus of earlier replies, on questions that come again in other words."""

import json
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import work
from benchmarks.page import Row
from benchmarks.run import Effort, Run, one_by_one, over_first
from tests.support.references import tokenizer


def earlier_replies(run: Run) -> Iterator[Row]:
    replies = run.plain_replies(one_by_one(work.ASKED_BEFORE, **work.CHAT_REPLY))
    texts = tokenizer().batch_decode(replies, skip_special_tokens=True)
    with TemporaryDirectory() as folder:
        path = Path(folder, "replies.jsonl")
        path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        run.pool.start("corpus", corpus=str(path))
    loads = one_by_one(work.ASKED_AGAIN, **work.CHAT_REPLY)
    rounds = run.compare("Corpus", run.pool.get("plain", "corpus"), loads, Effort(220), over_first)
    yield {"Corpus, tokens": sum(map(len, replies))} | run.gain("Corpus", rounds, "corpus")
    run.pool.close("corpus")
