"""Reads the names, shapes and types of a checkpoint's tensors from its files' headers."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

if TYPE_CHECKING:
    from vllm import EngineArgs
    from vllm.config import LoadConfig

Shape = tuple[int, ...]
_WEIGHT_FILE_SUFFIXES = (".safetensors", ".bin", ".pt")
_reads_only_local = ContextVar("reads_only_local", default=False)
_SAFETENSORS_TYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int8: "I8",
}


class Header(NamedTuple):
    shape: Shape
    dtype: str  # as safetensors names it
    file: str

    @classmethod
    def of(cls, tensor: Tensor, file: str) -> "Header":
        return cls(
            tuple(tensor.shape), _SAFETENSORS_TYPES.get(tensor.dtype, str(tensor.dtype)), file
        )


@dataclass
class Weights:
    """The headers of a checkpoint's tensors, by name. Values are read only on request."""

    headers: dict[str, Header] = field(default_factory=dict)
    unlisted: set[str] = field(default_factory=set)  # tensors in files that the index leaves out
    # Values that were kept from a stream, which cannot be read again.
    values: dict[str, Tensor] = field(default_factory=dict)

    def __contains__(self, name: str) -> bool:
        return name in self.headers

    def any_ends_with(self, ending: str) -> bool:
        """Whether some tensor's name ends with these whole, dot-separated parts."""
        return any(f".{name}".endswith(f".{ending}") for name in self.headers)

    def has_module(self, name: str) -> bool:
        """Whether some tensor lies under the module with this full name."""
        return name in self._modules

    @cached_property
    def _modules(self) -> set[str]:
        parents = {name.rpartition(".")[0] for name in self.headers}
        return {name.rsplit(".", up)[0] for name in parents for up in range(name.count(".") + 1)}

    def under(self, prefix: str) -> "Weights":
        own = {name: header for name, header in self.headers.items() if name.startswith(prefix)}
        return Weights(own, self.unlisted & own.keys(), self.values)

    def value(self, name: str) -> Tensor:
        return self.values[name] if name in self.values else _value(self.headers[name].file, name)


def _value(path: str, name: str) -> Tensor:
    if not path.endswith(".safetensors"):
        return torch.load(path, map_location="cpu", weights_only=True)[name]
    with safe_open(path, "pt") as file:
        return file.get_tensor(name)


def _headers(path: str) -> Iterator[tuple[str, Header]]:
    if not path.endswith(".safetensors"):
        for name, tensor in torch.load(path, map_location="meta", weights_only=True).items():
            yield name, Header.of(tensor, path)
        return
    with safe_open(path, "pt") as file:
        for name in file.offset_keys():
            part = file.get_slice(name)
            yield name, Header(tuple(part.get_shape()), part.get_dtype(), path)


def _checked_headers(path: str) -> dict[str, Header]:
    """Returns a file's headers, or raises an error that names the file if it is damaged."""
    try:
        return dict(_headers(path))
    except Exception as error:  # safetensors, zip and pickle each raise their own types.
        raise ValueError(
            f"The file {path} ({Path(path).stat().st_size:,} bytes) is cut short, or holds no "
            f"weights: {str(error).partition('.')[0]}. Download it again."
        ) from None


def is_local(model: str) -> bool:
    return Path(model).is_dir() and any(
        p.suffix in _WEIGHT_FILE_SUFFIXES for p in Path(model).iterdir()
    )


@contextmanager
def only_local_weights() -> Iterator[None]:
    """Has `read` return None, and download nothing, unless a model's folder holds its weights."""
    token = _reads_only_local.set(True)
    try:
        yield
    finally:
        _reads_only_local.reset(token)


def read(
    model: str, revision: str | None, load_config: "LoadConfig", mtp_prefix: str | None = None
) -> Weights | None:
    """Reads the headers of the files that vLLM will load, and downloads them if necessary.

    Returns None unless vLLM's default loader is in use. Some exports leave an MTP layer's file out
    of the index, so the other files are searched for `mtp_prefix` if the listed ones lack it.
    """
    from vllm.model_executor.model_loader import DefaultModelLoader, get_model_loader

    if _reads_only_local.get() and not is_local(model):
        return None
    if not isinstance(loader := get_model_loader(load_config), DefaultModelLoader):
        return None
    try:
        folder, paths, *_ = loader._prepare_weights(model, None, revision, True, None)
    except (RuntimeError, OSError) as error:
        raise ValueError(f"{model} lacks a file of weights ({error}). Download it again.") from None
    weights = Weights()
    for path in sorted(paths):
        for name, header in _checked_headers(path).items():
            if name in weights and not torch.equal(weights.value(name), _value(path, name)):
                raise ValueError(
                    f"{weights.headers[name].file} and {path} each hold a different {name}, and "
                    "either might be loaded. Remove the file that belongs to another checkpoint."
                )
            weights.headers[name] = header
    if mtp_prefix and not weights.under(mtp_prefix).headers:
        for path in sorted({*map(str, Path(folder).glob("*.safetensors"))} - {*paths}):
            found = Weights(_checked_headers(path)).under(mtp_prefix).headers
            weights.headers |= found
            weights.unlisted |= found.keys()
    return weights


def draft_load_config(settings: dict[str, Any], engine_args: "EngineArgs") -> "LoadConfig":
    """Returns the speculative config's `draft_load_config`, or else the target's load config."""
    from vllm.config import LoadConfig

    own = settings.get("draft_load_config")
    return LoadConfig(**own) if isinstance(own, dict) else own or engine_args.create_load_config()
