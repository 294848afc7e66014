"""Declares the fields that the emulator keeps on torch's storages.

A storage is what a tensor's views share, and torch builds it, so it cannot be of a subclass. A weak
dictionary beside the storages would slow every operator that the audit sees.
"""

from collections.abc import Callable
from typing import cast

from torch import Tensor, UntypedStorage


class Storage(UntypedStorage):
    """The type of any storage once the loop below has given torch's class these defaults."""

    on_host: bool | None = None  # where an NPU's machine would keep it; None until the audit knows
    pool: object = None  # the graphs' `Pool` that its memory belongs to, if any


for _field in Storage.__annotations__:
    setattr(UntypedStorage, _field, vars(Storage)[_field])

storage_of = cast(Callable[[Tensor], Storage], Tensor.untyped_storage)
