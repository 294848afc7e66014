"""Downloads test models and prints their folders: `python tools/fetch_models.py 135M 360M`.

A size names a SmolLM2, and "granite" a mixture of experts.
"""

import sys
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# File by file, because some mirrors of the Hub do not list repositories.
FILES = (
    "config.json",
    "generation_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "model.safetensors",
)


def fetch(size: str) -> str:
    name = GRANITE if size == "granite" else f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    for file in FILES:
        path = try_to_load_from_cache(name, file)
        if not isinstance(path, str):
            path = hf_hub_download(name, file)
    return str(Path(path).parent)


if __name__ == "__main__":
    for size in sys.argv[1:]:
        print(fetch(size))
