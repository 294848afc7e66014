"""Reads the names and shapes of a drafter's weights, and none of their values."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Weights:
    shapes: dict[str, Shape]
    files: dict[str, str]  # the file that holds each

    def any_ends_with(self, ending: str) -> bool:
        return any(f".{name}".endswith(f".{ending}") for name in self.shapes)

    def under(self, prefix: str) -> "Weights":
        return Weights({n: s for n, s in self.shapes.items() if n.startswith(prefix)}, self.files)


def _header(path: str) -> dict[str, Shape]:
    if path.endswith(".safetensors"):
        with safe_open(path, "pt") as file:
            return {name: tuple(file.get_slice(name).get_shape()) for name in file.offset_keys()}
    tensors = torch.load(path, map_location="meta", weights_only=True)
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def read(settings: dict[str, Any], engine_args: Any) -> Weights | None:
    """From the files that vLLM will load, which this downloads. None for its other loaders."""
    from vllm.config import LoadConfig
    from vllm.model_executor.model_loader import DefaultModelLoader, get_model_loader

    model, config = settings["model"], settings.get("draft_load_config")
    config = LoadConfig(**config) if isinstance(config, dict) else config
    loader = get_model_loader(config or engine_args.create_load_config())
    if not isinstance(loader, DefaultModelLoader):
        return None
    try:
        _, paths, *_ = loader._prepare_weights(model, None, settings.get("revision"), True, None)
    except (RuntimeError, OSError) as error:
        raise ValueError(
            f"The drafter {model} lacks a file of weights ({error}). Download it again."
        ) from None
    weights = Weights({}, {})
    for path in sorted(paths):
        try:
            shapes = _header(path)
        except Exception as error:  # safetensors, zip and pickle each raise their own kinds
            raise ValueError(
                f"The drafter's file {path} ({Path(path).stat().st_size:,} bytes) is cut short, or "
                f"holds no weights: {str(error).partition('.')[0]}. Download it again."
            ) from None
        weights.shapes.update(shapes)
        weights.files.update(dict.fromkeys(shapes, path))
    return weights
