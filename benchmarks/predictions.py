"""Measures how much of an exact prediction is used, and what an inexact one gains or costs."""

from collections.abc import Iterator
from dataclasses import replace
from statistics import mean

from benchmarks import work
from benchmarks.page import Row
from benchmarks.run import Effort, Run, encode, load_of, log, one_by_one, over_first
from tests.support.references import tokenizer

_EXACT_REPLY = {"max_tokens": 120, "ignore_eos": True}
_FRESH_SERVERS = 3
_WRONG_WORDS = ("indeed", "harbour", "zeppelins", "the")


def exact(run: Run) -> Iterator[Row]:
    prompts = list(map(encode, work.PREDICTED[: 1 if run.quick else _FRESH_SERVERS]))
    replies = run.plain_replies([load_of(prompts, **_EXACT_REPLY)], "360M plain")
    run.pool.close("360M plain")
    for beside, chats in {"Nothing": [], "Three chats": work.CHATS[:3]}.items():
        if not run.wants(row := f"Beside {beside.lower()}"):
            continue
        got, shares = [], []
        for prompt, expected in zip(prompts, replies, strict=True):
            params = [_EXACT_REPLY | {"extra_args": {"prediction": expected}}]
            params += [_EXACT_REPLY] * len(chats)
            engine = run.pool.get("360M suffix")["360M suffix"]
            reply, taken = engine.predicted([prompt, *map(encode, chats)], params)
            run.pool.close("360M suffix")
            log(f"{row}: {taken} of {len(reply)} tokens")
            got.append(reply)
            shares.append(taken / len(reply))
        yield {
            "Beside it": beside,
            "Fresh servers": len(shares),
            "Share of the reply taken from it": f"{mean(shares):.0%}",
            "Range": f"{min(shares):.0%} to {max(shares):.0%}",
            **run.same_replies(f"An exact prediction, {row}", replies, got),
        }


def _with_wrong_words(text: str) -> str:
    """Returns the text with every twentieth word replaced."""
    words = text.split(" ")
    for count, place in enumerate(range(10, len(words), 20)):
        words[place] = _WRONG_WORDS[count % len(_WRONG_WORDS)]
    return " ".join(words)


def inexact(run: Run) -> Iterator[Row]:
    loads = one_by_one(work.PREDICTED, **work.CHAT_REPLY)
    edited, wrong = loads[: 2 if run.quick else 24], loads[24:]
    texts = tokenizer().batch_decode(run.plain_replies(edited), skip_special_tokens=True)
    cases = [
        ("The reply, with one word in twenty wrong", edited, list(map(_with_wrong_words, texts))),
        ("Another question's reply", wrong, texts),
    ]
    for kind, loads, predictions in cases:
        if not run.wants(kind):
            continue
        predicted = [
            replace(load, predictions={0: text})
            for load, text in zip(loads, predictions, strict=False)
        ]
        engines = run.pool.get("plain", "suffix")
        rounds = run.compare(kind, engines, predicted, Effort(110), over_first)
        yield {"Prediction": kind} | run.gain(kind, rounds, "suffix")
