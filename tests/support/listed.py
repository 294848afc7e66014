"""Drafters that are limited to a listed vocabulary."""

import itertools
from pathlib import Path

from tests.support import references
from tests.support.methods import K
from vllm_ascend_spec.speculation.settings import draft_vocabulary

LISTED = list(range(2, 512, 3))  # 170 tokens, which vLLM pads to 192 rows


def listing(spec, folder, tokens=LISTED):
    path = Path(folder, "list.json")
    path.write_text(draft_vocabulary.as_text(tokens, references.tokenizer()))
    return spec | {"draft_vocabulary": str(path)}


def assert_reference_drafts(spec, target, text, drafts):
    whole = {key: value for key, value in spec.items() if key != "draft_vocabulary"}
    lengths = [length for length in drafts if length + K <= len(text)]
    found = [drafts[length] for length in lengths]
    assert len(found) > 2 and set(itertools.chain(*found)) <= set(LISTED)
    assert found == [references.drafts(spec, text, length, target) for length in lengths]
    assert found != [references.drafts(whole, text, length, target) for length in lengths]
