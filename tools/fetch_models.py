"""Downloads SmolLM2 models and prints their folders: `python tools/fetch_models.py 135M 360M`."""

import sys
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache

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
    name = f"HuggingFaceTB/SmolLM2-{size}-Instruct"
    for file in FILES:
        path = try_to_load_from_cache(name, file)
        if not isinstance(path, str):
            path = hf_hub_download(name, file)
    return str(Path(path).parent)


if __name__ == "__main__":
    for size in sys.argv[1:]:
        print(fetch(size))
