"""Writes corpora, and drafts from them with a plain loop."""

import json
from collections import Counter

from vllm_ascend_spec.speculation.corpus.index import MAX_MATCH

THE_END = float("inf")  # It loses a tie, which the lowest token wins.


def write(path, documents):
    """Returns the setting for a corpus of these lists of token ids."""
    path.write_text("".join(json.dumps({"token_ids": each}) + "\n" for each in documents))
    return {"corpus": str(path)}


def draft(documents, history, k):
    """Returns the commonest continuation of the longest match, and that match's length."""
    for size in range(min(MAX_MATCH, len(history)), 0, -1):
        rests = [
            [*document[end:], THE_END]
            for document in documents
            for end in range(size, len(document) + 1)
            if document[end - size : end] == history[-size:]
        ]
        if rests:
            break
    else:
        return [], 0
    tokens = []
    while len(tokens) < k:
        counts = Counter(rest[0] for rest in rests)
        token = max(sorted(counts), key=counts.get)
        if token == THE_END:
            break
        tokens.append(token)
        rests = [rest[1:] for rest in rests if rest[0] == token]
    return tokens, size
