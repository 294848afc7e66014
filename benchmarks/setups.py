"""The model and the speculative config of each engine that the tables name."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from tests.support import adapters, checkpoints
from tests.support.checkpoints import smol
from tests.support.quantized import quantized
from tools.fetch_models import fetch

SUFFIX = {"method": "suffix", "num_speculative_tokens": 15}
# These are the sizes of a match that `bench` and `explain` suggest.
NGRAM = SUFFIX | {"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 5}


class Setup(NamedTuple):
    model: str
    spec: dict[str, Any] | None = None
    adapter: str | None = None  # the folder of a LoRA adapter that every request uses


def _w8a8(size: str) -> str:
    return quantized(smol(size), "ascend-dynamic")


def _drafter(folder: str) -> dict[str, Any]:
    return {"model": folder, "num_speculative_tokens": 5}


def _useless_drafter() -> str:
    """Returns a model that costs as much as SmolLM2-135M, but drafts the least likely token."""

    def build(folder: Path) -> None:
        config, weights = checkpoints.read(smol("135M"))
        weights["model.norm.weight"] *= -1
        checkpoints.write(folder, config, weights)

    return checkpoints.cached_folder("useless", build)


def _adapter(size: str) -> str:
    def build(folder: Path) -> None:
        adapters.random(smol(size), folder, rank=16, strength=0.02)

    return checkpoints.cached_folder(f"adapter-{size}", build, adapters.__file__)


def setup_of(target: str, name: str) -> Setup:
    """Returns the named set-up, with SmolLM2 of the size `target`. It may build a checkpoint."""
    setups: dict[str, Callable[[], Setup]] = {
        "plain": lambda: Setup(smol(target)),
        "suffix": lambda: Setup(smol(target), SUFFIX),
        "corpus": lambda: Setup(smol(target), SUFFIX),  # Its table adds the files.
        "ngram": lambda: Setup(smol(target), NGRAM),
        "drafter": lambda: Setup(smol(target), _drafter(smol("135M"))),
        "drafter in W8A8": lambda: Setup(smol(target), _drafter(_w8a8("135M"))),
        "useless drafter": lambda: Setup(smol(target), _drafter(_useless_drafter())),
        "both": lambda: Setup(smol(target), _drafter(smol("135M")) | {"with_lookup": True}),
        "W8A8 plain": lambda: Setup(_w8a8(target)),
        "W8A8 drafter": lambda: Setup(_w8a8(target), _drafter(_w8a8("135M"))),
        "W8A8 lookup": lambda: Setup(_w8a8(target), SUFFIX),
        "adapter": lambda: Setup(smol(target), adapter=_adapter(target)),
        "360M plain": lambda: Setup(smol("360M")),
        "360M suffix": lambda: Setup(smol("360M"), SUFFIX),
        "Granite plain": lambda: Setup(fetch("granite")),
        "Granite W8A8": lambda: Setup(quantized(fetch("granite"), "ascend-dynamic")),
        "Granite W4A8": lambda: Setup(quantized(fetch("granite"), "ascend-w4a8")),
        "Granite suffix": lambda: Setup(fetch("granite"), SUFFIX),
    }
    return setups[name]()
