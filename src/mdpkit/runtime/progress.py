"""Show how a long job is going."""

import math
import sys
from collections.abc import Callable

_QUIET_SECONDS = 1.0  # a shorter job shows nothing
_REDRAW_SECONDS = 0.2


class Progress:
    """One line on standard error, which appears after a second and is wiped at the end."""

    def __init__(self, *, wanted: bool) -> None:
        self._next = _QUIET_SECONDS if wanted else math.inf
        self._width = 0

    def show(self, seconds: float, text: Callable[[], str]) -> None:
        if seconds >= self._next:
            self._next = seconds + _REDRAW_SECONDS
            self._draw(f"{seconds:.0f} s, {text()}")

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self._width:
            self._draw("")  # blanks the line
            self._draw("")  # returns to its start

    def _draw(self, line: str) -> None:
        print(f"\r{line:<{self._width}}", end="", file=sys.stderr, flush=True)
        self._width = len(line)
