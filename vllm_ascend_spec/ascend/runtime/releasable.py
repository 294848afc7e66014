"""Device memory whose pages can be given back and taken again, while its addresses stay."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple


class Span(NamedTuple):
    address: int
    size: int  # bytes


class ReleasablePool(ABC):
    """The memory of the tensors that were allocated in one `collecting` block."""

    @abstractmethod
    def collecting(self) -> AbstractContextManager[None]:
        """Takes in what is allocated until the block ends. A pool has only one such block."""

    @abstractmethod
    def allocations(self) -> list[Span]:
        """Returns the storage of each tensor."""

    @abstractmethod
    def back_up(self, spans: Sequence[Span]) -> Callable[[], None]:
        """Copies these off the device, and returns a function that copies them back."""

    @abstractmethod
    def release(self) -> None:
        """Gives the pages back. Any access is then a fault."""

    @abstractmethod
    def take_again(self) -> None:
        """Maps new pages at the same addresses. Their contents are undefined."""
