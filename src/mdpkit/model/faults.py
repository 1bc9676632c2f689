"""Where checks report what they find."""

import warnings
from collections.abc import Callable, Hashable, Sequence

from mdpkit.errors import ModelError
from mdpkit.runtime.jit import Ints


class Faults:
    """Raises the first problem. The subclass that `check` uses lists them all, and lets the work go on."""

    def add(self, kind: str, places: Ints | Sequence[int], word: Callable[[int], str], column: Hashable = None) -> None:
        """`word` gives the message for one of the places. If they are rows of a `column`, each cell counts once."""
        if len(places):
            raise ModelError(word(int(places[0])))

    def note(self, text: str) -> None:
        """Something that the user should know, but that refuses nothing."""
        warnings.warn(text, stacklevel=2)


FIRST = Faults()
