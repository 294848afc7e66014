"""Changes attributes of vLLM's objects and modules for the length of a block."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any


@contextmanager
def temporarily(instance: object, /, **fields: object) -> Iterator[None]:
    """Sets fields of one of vLLM's objects until the block ends.

    This is for a call of vLLM's that reads those fields and has no argument for them. A field that
    vLLM has renamed raises AttributeError here, rather than being set to no effect.
    """
    originals = {name: getattr(instance, name) for name in fields}
    try:
        for name, value in fields.items():
            setattr(instance, name, value)
        yield
    finally:
        for name, value in originals.items():
            setattr(instance, name, value)


@contextmanager
def temporarily_replaced(replacements: Mapping[tuple[ModuleType, str], Any]) -> Iterator[None]:
    """Replaces attributes of modules, each given as (module, name), until the block ends.

    vLLM's `register_kernels` cannot be undone, and a comparison needs the original afterwards.
    """
    with ExitStack() as stack:
        for (module, name), replacement in replacements.items():
            stack.enter_context(temporarily(module, **{name: replacement}))
        yield
