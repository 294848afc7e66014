"""Shows on stderr how far a comparison is, and when it will end."""

import time
from collections.abc import Callable
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.text import Text

from vllm_ascend_spec.tools.bench.text import duration, printable

_SECONDS_BETWEEN_LINES = 10


class Progress:
    """Prints a line for each stage.

    Within a stage, a terminal has a last line that is redrawn, and a log gets a line at intervals.
    """

    def __init__(self, seconds_left: Callable[[], float | None]) -> None:
        self._seconds_left = seconds_left
        self._start_time = self._last_line_time = time.monotonic()
        self._stage = ""
        self._done = 0.0
        self._console = Console(stderr=True, soft_wrap=True)
        self._live = Live(
            console=self._console,
            get_renderable=lambda: Text(self._line()),
            refresh_per_second=1,
            transient=True,
            redirect_stdout=False,
        )
        # rich also takes a file for a terminal, where FORCE_COLOR is set.
        self._redraws = self._console.is_interactive and self._console.file.isatty()

    def __enter__(self) -> Self:
        if self._redraws:
            self._live.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._live.stop()

    def __call__(self, stage: str, done: float) -> None:
        now = time.monotonic()
        is_due = not self._redraws and now - self._last_line_time >= _SECONDS_BETWEEN_LINES
        is_new = stage != self._stage
        self._stage, self._done = stage, done
        if is_new or is_due:
            self._last_line_time = now
            self._console.print(Text(self._line()))

    def _line(self) -> str:
        line = f"{self._done:4.0%}  {duration(round(time.monotonic() - self._start_time))} gone"
        if (left := self._seconds_left()) is not None:
            end = time.strftime("%H:%M", time.localtime(time.time() + left))
            line += f", about {duration(round(left))} left (until {end})"
        return f"{line}: {printable(self._stage)}"
